"""Proving that one holds the swarm's secret, without showing it."""

import hashlib
import hmac
import secrets

import msgspec

from lightning_swarm.transport.engine import DHTRecord, RecordValidatorBase

PROOF_BYTES = 32


def new_secret() -> str:
    """Return a random secret of 144 bits."""
    return secrets.token_urlsafe(18)


class Admission(RecordValidatorBase):
    """Makes and checks proofs of the secret, for streams and for DHT records.

    A node neither stores nor believes a record that lacks a proof. A swarm without a secret runs the same code with an
    empty one.
    """

    def __init__(self, secret: str) -> None:
        # Slow on purpose: strangers see DHT keys and proofs, and could try guesses against them.
        self._key = hashlib.scrypt(secret.encode(), salt=b"lightning-swarm", n=1 << 14, r=8, p=1) if secret else b""

    def prove(self, *claim: object) -> bytes:
        """Return the HMAC of a claim under the secret."""
        return hmac.digest(self._key, msgspec.msgpack.encode(claim), "sha256")

    def accepts(self, proof: bytes | memoryview, *claim: object) -> bool:
        """Check a proof, in constant time."""
        return hmac.compare_digest(proof, self.prove(*claim))

    def sign_value(self, record: DHTRecord) -> bytes:
        return record.value + self.prove(*_claim(record, record.value))

    def strip_value(self, record: DHTRecord) -> bytes:
        return record.value[:-PROOF_BYTES]

    def validate(self, record: DHTRecord) -> bool:
        return self.accepts(record.value[-PROOF_BYTES:], *_claim(record, self.strip_value(record)))


def _claim(record: DHTRecord, value: bytes) -> tuple[object, ...]:
    return "record", record.key, record.subkey, value, float(record.expiration_time)
