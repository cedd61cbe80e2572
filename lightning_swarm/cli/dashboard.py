"""The monitor's picture of a run. All text goes in as `Text`, which rich does not search for markup."""

from dataclasses import dataclass

import numpy as np
from rich.bar import Bar
from rich.console import Console, ConsoleOptions, RenderResult
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from lightning_swarm.errors import printable
from lightning_swarm.telemetry.status import Overview, PeerView
from lightning_swarm.transport.addresses import place_of
from lightning_swarm.transport.names import is_client, short_name

_EVENTS = 5
_CURVE_ROWS = 10
_MIN_CURVE_ROWS = 3
_OTHER_ROWS = 9
_LABEL_WIDTH = 10
_QUIET_SECONDS = 10.0
# A Braille character is 4 by 2 dots, each one bit of its code.
_BRAILLE = 0x2800
_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


@dataclass(frozen=True)
class Dashboard:
    """Renders an overview with rich: a summary, the peers, the loss curve and the latest events."""

    run_id: str
    overview: Overview
    fit_height: bool = False
    silence: float = 0.0
    """The age of `overview`, if a newer one is overdue."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        overview = self.overview
        peers, events, curve_rows = overview.peers, overview.events[-_EVENTS:], _CURVE_ROWS
        if self.fit_height:
            room = options.size.height - _OTHER_ROWS - len(events)
            curve_rows = max(_MIN_CURVE_ROWS, min(_CURVE_ROWS, room - len(peers)))
            peers = peers[: max(1, room - curve_rows)]
        yield _heading(printable(self.run_id, 60))
        yield _summary(overview, self.silence)
        yield _heading(f"peers: {len(overview.peers)}" + f", the first {len(peers)} shown" * (peers != overview.peers))
        yield _table(peers, sum(peer.samples_per_second for peer in overview.peers))
        yield _heading("loss")
        yield from _chart(overview.loss_curve, max(10, options.max_width - _LABEL_WIDTH - 2), curve_rows)
        yield _heading(f"events, as peer {short_name(overview.seen_by)} saw them")
        for event in events:
            yield _line((f"{_duration(event.seconds_ago):>{_LABEL_WIDTH - 4}} ago  ", "dim"), event.text)


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _heading(text: str) -> Rule:
    return Rule(Text(text, "bold"), align="left", style="dim")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.0f} h"


def _speed(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _summary(overview: Overview, silence: float) -> Text:
    loss = "-" if overview.loss is None else f"{overview.loss:.4g}"
    line = _line(
        "step ", (f"{overview.step:,}", "bold"), "   loss ", (loss, "bold"), f"   {overview.samples:,} samples   "
    )
    quiet = overview.seconds_since_step
    if silence:
        return line.append(f"no answer for {_duration(silence)}", "yellow")
    if len(overview.peers) < overview.min_peers:
        return line.append(f"waiting for {overview.min_peers} peers", "yellow")
    if quiet is None:
        return line.append("no step yet", "yellow")
    if quiet > _QUIET_SECONDS and (quiet * overview.steps_per_second > 3 or not overview.steps_per_second):
        return line.append(f"last update {_duration(quiet)} ago", "yellow")
    return line.append(f"{_speed(overview.samples_per_second)} samples/s   {_speed(overview.steps_per_second)} steps/s")


def _table(peers: list[PeerView], total_speed: float) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("peer", no_wrap=True)
    table.add_column("address", no_wrap=True, max_width=24)
    table.add_column("samples/s", no_wrap=True, justify="right")
    table.add_column("share", no_wrap=True, justify="right")
    table.add_column(width=10)
    table.add_column("state")
    for peer in peers:
        share = peer.samples_per_second / (total_speed or 1)
        trouble = [f"sits out: {peer.sits_out}"] * bool(peer.sits_out)
        trouble += [f"{peer.refused_updates} refused"] * bool(peer.refused_updates)
        table.add_row(
            Text(short_name(peer.name)),
            Text(printable(place_of(peer.addresses[0])) if peer.addresses and not is_client(peer.name) else "-"),
            Text(_speed(peer.samples_per_second)),
            Text(f"{share:.0%}"),
            Bar(1, 0, share, color="green"),
            _line((", ".join(trouble), "yellow") if trouble else peer.role),
        )
    return table


def _chart(curve: list[tuple[int, float]], columns: int, rows: int) -> list[Text]:
    points = [(step, loss) for step, loss in curve if abs(loss) < 1e300]
    if len(points) < 2:
        return [_line(("The curve appears after two steps in which training_step returns a loss.", "dim"))]
    steps, losses = np.array(points).T
    values = np.interp(np.linspace(steps[0], steps[-1], 2 * columns), steps, losses)
    low, high = values.min(), values.max()
    # A loss that has fallen far would be a flat line at the bottom.
    logarithmic = 0 < 20 * low < high
    scaled = np.log(values) if logarithmic else values
    depths = np.rint((scaled.max() - scaled) / (np.ptp(scaled) or 1) * (4 * rows - 1))
    before, levels = np.concatenate([depths[:1], depths[:-1]]), np.arange(4 * rows)[:, None]
    dots = (np.minimum(before, depths) <= levels) & (levels <= np.maximum(before, depths))
    codes = _BRAILLE + np.einsum("rycx,yx->rc", dots.reshape(rows, 4, columns, 2), _DOT_BITS)
    labels = [f"{high:.4g}", *[""] * (rows - 2), f"{low:.4g}"]
    labels[rows // 2] = "log scale" * bool(logarithmic)
    lines = [
        _line((f"{label:>{_LABEL_WIDTH}} │", "dim"), ("".join(map(chr, row)).replace(chr(_BRAILLE), " "), "cyan"))
        for label, row in zip(labels, codes, strict=True)
    ]
    first, last = f"step {points[0][0]:,}", f"{points[-1][0]:,}"
    return [*lines, _line((" " * (_LABEL_WIDTH + 2) + first + last.rjust(columns - len(first)), "dim"))]
