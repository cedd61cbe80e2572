"""Everything that peers say to each other. Decoding checks every field's type, and runs no code from the peer."""

import hashlib
from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from lightning_swarm.transport.frames import parse

PROTOCOL_VERSION = 2

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
VectorType = Literal["float32", "float64", "uint8"]
Collective = Literal["sum", "copy", "gather"]
Refusal = Literal["not finite", "outsized", "absurd sample count", "another shape", "not as declared"]
RestCause = Literal["slow link", "late", "cut off", "bad updates"]

Key = tuple[int, int]
"""Where a round stands in a run: the number of steps taken before it, and a phase. Rounds happen in key order."""

WORK = 100
"""The last phase, whose round sums the members' gradients and completes the next step."""

LOSS = ""
"""The name of the training loss among a report's metrics. Nobody logs under it."""


@lru_cache(4096)
def tag(name: str) -> bytes:
    """Return a short hash that stands for a member's name. It keeps plans small, as each names every member."""
    return hashlib.blake2b(name.encode(), digest_size=6).digest()


class Record(msgspec.Struct, frozen=True, array_like=True):
    """An immutable value that is encoded as an array of its fields."""


class Head(Record, frozen=True):
    """Identifies a round, and with it the whole history that led to it."""

    id: str
    parent: str
    index: Count
    key: Key
    samples: Count
    """Samples in all steps so far. Of two histories, the one with more wins."""
    usual_norm: tuple[int, float] = (0, 0.0)
    """A checksum of the last step's layout, and the all-time maximum of the median norm per sample under it."""

    @property
    def steps(self) -> int:
        """The optimizer steps that have been taken once this round is applied."""
        return self.key[0] + (self.key[1] == WORK)


class Pace(Record, frozen=True):
    """The size and duration of a member's typical batch."""

    samples: Annotated[int, msgspec.Meta(ge=1, le=2**53)]
    seconds: Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]


class Total(Record, frozen=True):
    """A weighted sum of values and the sum of their weights, or a plain sum."""

    sum: float
    weight: float | None = None

    def __add__(self, other: "Total") -> "Total":
        unweighted = self.weight is None and other.weight is None
        return Total(self.sum + other.sum, None if unweighted else (self.weight or 0.0) + (other.weight or 0.0))


class Fingerprint(Record, frozen=True):
    """Identifies a batch that a member has drawn, so that another can notice that it draws the same."""

    sender: Count
    checksum: Count
    step: Count


class Report(Record, frozen=True, omit_defaults=True):
    """A member's metadata for a round, beside its vector. Merged over the members, it is what the round decided."""

    layout_signature: bytes = b""
    """What the vector means. Reports with different signatures are never merged."""
    size: Count = 0
    dtype: VectorType = "float32"
    collective: Collective = "sum"
    """Whether the result is the sum of the vectors, a copy of the most common one, or all of them end to end."""
    codec: Annotated[str, msgspec.Meta(max_length=16)] = "none"
    norm: float = 0.0
    """The vector's L2 norm. The coordinator screens by it, and reducers check the values against it."""
    samples: Count = 0
    weights: list[Count] = []
    """The samples behind each section of the vector, such as each optimizer's gradient. Added up."""
    included: bytes = b""
    """A byte for each tensor, which is 1 if the vector has values for it. Merged by bitwise or."""
    update_settings: bytes = b""
    """The learning rates and the like. Merged by majority, and the oldest member breaks a tie."""
    metrics: dict[str, Total] = {}
    reconcile: bool = False
    """Whether members compare their states after this step. One that asks is enough."""
    digests: list[int] = []
    """Merged into 1 where members differ and 0 where they agree."""
    fingerprints: list[Fingerprint] = []
    checksum: int = 0
    """For a copy: tells which members have the same vector."""
    parts: list[Count] = []
    """In the merged report of a gather: the size of each source's vector."""


class Message(Record, frozen=True, tag=True):
    """A record that is sent on its own, tagged with its class's name."""


class Hello(Message, frozen=True):
    """Tells a peer which coordinator the sender follows. From a coordinator, it is an invitation to join.

    Its encoding must never change: peers of different versions learn from it why they cannot train together.
    """

    coordinator: str
    spec: bytes
    settled: bool
    wants_reply: bool


class Join(Message, frozen=True):
    """Asks a coordinator to make the sender a member."""

    former_members: list[str]
    """Members of the sender's last group, who are likely to follow."""


class Leave(Message, frozen=True):
    """A goodbye, or the coordinator's answer to one."""

    finishing: bool = False
    """Whether the sender stays until the current exchange has ended."""


class Beat(Message, frozen=True):
    """A heartbeat."""


class Plan(Message, frozen=True):
    """Decides a round. Whoever then holds the whole result applies it, with no further vote."""

    attempt: str
    head: Head
    report: Report
    samples_by_member: dict[bytes, Count]
    """The samples of each member whose report was merged."""
    sources: dict[bytes, float]
    """The members whose vectors are summed, with their norms."""
    reducers: list[bytes]
    refused: dict[bytes, Refusal] = {}
    resend_to: list[bytes] = []
    """If set, the one source holds the result already, and hands it to these members."""


class Done(Message, frozen=True):
    """Tells the coordinator that the sender holds the whole result of an exchange."""

    attempt: str


class Stalled(Message, frozen=True):
    """Tells the coordinator that an exchange cannot finish, and whom the sender suspects."""

    attempt: str
    suspects: list[str]
    lied: bool = False
    """Whether the suspect sent values that are not finite, or larger than it declared."""


class Waiting(Message, frozen=True):
    """Tells the coordinator whom a long exchange is waiting for."""

    attempt: str
    peers: list[str]
    """Empty if they are many."""
    for_parts: bool
    """Whether it waits as a reducer for inputs, and not for results."""


class Halt(Message, frozen=True):
    """Asks a member to abandon its exchange and say how far it got."""

    view: str


class Position(Message, frozen=True):
    """Answers a `Halt` with the last round that the member has."""

    view: str
    head: Head
    synced: bool
    held: Plan | None
    """The plan of `head`, if the member still has its result and can resend it."""


class View(Message, frozen=True):
    """Announces the members, and the history that they go on from. Holds until the next `Halt`."""

    id: str
    members: list[str]
    head: Head | None
    """The history that the group goes on from. None if no member has the state to go with one."""
    outdated: list[str]
    """Members with another history, who must replay what they missed or download the state."""
    resting: dict[str, RestCause] = {}
    """Members that take no part in rounds for now, and follow the run at their own pace."""

    @property
    def active(self) -> list[str]:
        """The members that take part in rounds."""
        return [name for name in self.members if name not in self.resting]


class Status(Message, frozen=True):
    """Which round a member's training has reached, and its report once that is ready."""

    view: str
    quota_serial: int
    key: Key | None
    report: Report | None
    pace: Pace | None
    synced: bool
    holding: bool
    """Whether it asks that no round be closed."""
    downloading: bool
    min_peers: Count


class Quota(Message, frozen=True):
    """How many samples a member should have before it reports. Zero asks for a report after the current batch."""

    serial: int
    step: int
    samples: Count
    other_signature: bytes | None = None
    """The swarm's layout signature, if the member's report was left out for having another."""


class StandingQuota(Message, frozen=True):
    """A member's samples in every step until further notice. Replaces `Quota` where rounds overlap training."""

    samples: Annotated[float, msgspec.Meta(ge=0, le=2**62)]
    """In each step."""
    skip_to: int
    """The others are waiting, so steps before this one get no more batches."""


class Chunk(Message, frozen=True):
    """Heads a piece of a vector on its way to its reducer, or of the result on its way back."""

    attempt: str
    start: Count
    reduced: bool


class StateRequest(Message, frozen=True):
    """Asks a member for a snapshot of its training state, from round `min_index` or later."""

    id: int
    min_index: Count
    have: list[bytes]
    """Digests of the frozen tensors that the peer holds, and need not be sent."""


class ReplayRequest(Message, frozen=True):
    """Asks for the rounds between two heads, or all since one."""

    id: int
    since: str
    until: str | None


class StateCancel(Message, frozen=True):
    """Withdraws a request for the state or a replay."""

    id: int


class StateOffer(Message, frozen=True):
    """Answers a request for the state or a replay with the sizes of the blobs that follow."""

    id: int
    head: Head | None
    """None if the peer has no state to give."""
    sizes: list[Count]


class StateChunk(Message, frozen=True):
    """Heads a piece of those blobs."""

    id: int


_Any = (
    Hello | Join | Leave | Beat | Plan | Done | Stalled | Waiting | Halt | Position | View | Status | Quota
    | StandingQuota | Chunk | StateRequest | ReplayRequest | StateCancel | StateOffer | StateChunk
)  # fmt: skip
_decoder = msgspec.msgpack.Decoder(_Any)
encode = msgspec.msgpack.encode


def decode(header: bytes | memoryview) -> Message:
    """Parse a frame's header, or raise `BadFrameError`."""
    return parse(_decoder, header)
