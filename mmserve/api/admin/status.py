"""The routes that describe the server and its models."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import add
from typing import Any

import msgspec
from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.responses import Response

from mmserve import __version__
from mmserve.api.http import wire
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.ipc.messages import MemoryPlan
from mmserve.models.loading.fingerprint import fingerprint
from mmserve.service import Service
from mmserve.supervisor.replica import Replica
from mmserve.supervisor.worker_manager import WorkerManager


def status_routes(service: Service) -> APIRouter:
    router, started = APIRouter(), int(time.time())
    # Read beside the loading, and not when asked: by then training may have replaced the files.
    spec, reader = service.checkpoint.spec, ThreadPoolExecutor(1)
    weights = reader.submit(fingerprint, [*spec.weight_files, *spec.tower_files])
    reader.shutdown(wait=False)

    def cards() -> list[dict[str, Any]]:
        model = {
            "id": service.settings.model_name,
            "object": "model",
            "created": started,
            "owned_by": "mmserve",
            "root": service.settings.model_path,
            "max_model_len": service.max_model_len,
        }
        adapters = [
            model | {"id": adapter.name, "root": adapter.path, "parent": model["id"]}
            for adapter in service.adapters
        ]
        return [*(model | {"id": name} for name in service.settings.model_names), *adapters]

    @router.get("/v1/models")
    async def models() -> Response:
        """The served model under each name, and then its adapters."""
        return wire.json_response({"object": "list", "data": cards()})

    @router.get("/v1/models/{name:path}", responses={404: {"description": "No such model"}})
    async def model(name: str) -> Response:
        for card in cards():
            if card["id"] == name:
                return wire.json_response(card)
        raise HTTPException(404, "Not Found (/v1/models lists the models)")

    @router.get("/model_info")
    @router.get("/get_model_info", deprecated=True)
    async def model_info() -> Response:
        return wire.json_response(_model_info(service, await asyncio.wrap_future(weights)))

    @router.get("/server_info")
    @router.get("/get_server_info", deprecated=True)
    async def server_info() -> Response:
        return wire.json_response(_server_info(service))

    return router


def _model_info(service: Service, weights: str | None) -> dict[str, Any]:
    settings, spec = service.settings, service.checkpoint.spec
    thoughts = service.checkpoint.thoughts
    return {
        "model_path": settings.model_path,
        "revision": settings.revision,
        "commit": service.checkpoint.commit,
        "served_model_name": settings.model_name,
        "tokenizer_path": settings.tokenizer_path or settings.model_path,
        "is_generation": spec.task == "generate",
        "has_image_understanding": spec.vision is not None,
        "model_type": spec.model_type,
        "architectures": spec.architectures,
        "weight_version": settings.weight_version,
        "weights_fingerprint": weights,
        "adapter_fingerprints": {
            adapter.name: adapter.packed.digest[:16].hex() for adapter in service.adapters
        },
        "reasoning_parser": thoughts.name if thoughts else None,
    }


def _server_info(service: Service) -> dict[str, Any]:
    managers, supervisor = service.fleet.managers, service.supervisor
    common = msgspec.structs.asdict(service.settings.without_secrets) | {
        "version": __version__,
        "state": service.state,
        "served_model_name": service.settings.model_name,
        "context_length": service.checkpoint.spec.context_length,
        "decoder_pids": service.decoders.pids,
        "video_decoder_pids": service.decoders.videos.pids,
        "grammar_pids": service.grammars.pids,
        "live_requests": service.quota.requests,
        "live_request_bytes": service.quota.bytes,
        "quarantined_requests": len(supervisor.quarantine),
        "moved_requests": supervisor.moved_requests,
    }
    del common["api_key"], common["api_keys"]
    parts = [_replica_info(manager, supervisor.replicas[manager.rank]) for manager in managers]
    totals = {name: reduce(add, (part[name] for part in parts)) for name in parts[0]}
    states = [
        common | part | _plan_info(replica.plan) | {"dp_rank": replica.rank}
        for part, replica in zip(parts, supervisor.replicas, strict=True)
    ]
    return common | totals | _plan_info(supervisor.plan) | {"internal_states": states}


def _replica_info(manager: WorkerManager, replica: Replica) -> dict[str, Any]:
    """What adds up over the replicas."""
    load, standby = replica.load, manager.standby
    return {
        "engine_pids": replica.worker.pids if replica.worker else [],
        "standby_pids": standby.pids if standby and standby.is_warm else [],
        "spare_pids": manager.spare.pids if manager.spare else [],
        "keeper_pids": manager.keeper.pids if manager.keeper else [],
        "engine_restarts": manager.restarts,
        "takeovers": [takeover._asdict() for takeover in manager.takeovers],
        "running_requests": load.running,
        "waiting_requests": load.waiting,
        "kv_pages_in_use": load.pages_in_use,
        "image_tiles_in_use": load.feature_tiles_in_use,
        "preemptions": load.preemptions,
        "step_retries": load.step_retries,
        "out_of_memory_retries": load.out_of_memory_retries,
    }


def _plan_info(plan: MemoryPlan | None) -> dict[str, Any]:
    if not plan:
        return {}
    return {
        "device": plan.device,
        "dtype": plan.dtype,
        "chunked_prefill_size": plan.step_tokens,
        "page_size": PAGE_SIZE,
        "max_total_num_tokens": plan.pages * PAGE_SIZE,
        "memory_plan": dict(plan.table),
        "memory_budget": plan.budget_bytes,
    }
