"""How a call names its adapter and itself, on the routes that have a `model`."""

import uuid

from mmserve.api.fields.schema import RequestName, Schema
from mmserve.errors import InvalidRequest
from mmserve.service import Service


class Naming(Schema):
    model: str | None = None
    """The served model or an adapter. On a server without adapters, any name will do."""
    lora_path: str | None = None
    rid: RequestName | None = None
    """The reply's id, which no other live request of the same API key may have."""

    @property
    def adapter_field(self) -> str:
        return "lora_path" if self.lora_path else "model"

    def name(self, prefix: str) -> str:
        return self.rid or prefix + uuid.uuid4().hex

    def adapter(self, service: Service) -> str | None:
        named = _named_adapter(self.model, service)
        if self.lora_path and named and named != self.lora_path and named in service.adapters:
            raise InvalidRequest("lora_path", f"differs from the adapter in model, {named!r}")
        return self.lora_path or named


def _named_adapter(model: str | None, service: Service) -> str | None:
    """With no adapters, any name means the base model. With some, a misspelt one must not."""
    names, adapters = service.settings.model_names, service.adapters
    if not model or model in names:
        return None
    if model in adapters:
        return model
    for prefix in (f"{name}:" for name in (*names, "base")):
        if model.startswith(prefix):
            return model.removeprefix(prefix)
    return model if adapters.are_enabled else None
