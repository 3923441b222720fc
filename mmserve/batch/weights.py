"""Which weights answer a job, so that no output mixes those of two models."""

from mmserve.client.client import Client
from mmserve.client.replies import ModelInfo
from mmserve.errors import StartupError


class Weights:
    def __init__(self, info: ModelInfo) -> None:
        self._info, self._is_in_doubt = info, False

    @property
    def are_known(self) -> bool:
        return bool(self._info.weights_fingerprint)

    def of(self, model: str | None) -> str | None:
        """The fingerprint for a line that this model or adapter answered."""
        base = self._info.weights_fingerprint
        adapter = self._info.adapter_fingerprints.get(model or "")
        return f"{base}+{adapter}" if base and adapter else base

    def differ_from(self, stored: str, model: str | None) -> bool:
        """An adapter that is not loaded now answers no more rows, so then only its base counts."""
        now = self.of(model)
        return now is not None and now not in (stored, stored.partition("+")[0])

    def doubt(self) -> None:
        """The server may be restarting, and may come back with others."""
        self._is_in_doubt = self.are_known

    async def confirm(self, client: Client) -> None:
        if self._is_in_doubt and (now := Weights(await client.model_info())).are_known:
            for model in (None, *self._info.adapter_fingerprints):
                if now.differ_from(self.of(model) or "", model):
                    raise StartupError(
                        f"{client.url} has come back with other weights; "
                        "the same command does the rest once it has the job's own"
                    )
            self._is_in_doubt = False
