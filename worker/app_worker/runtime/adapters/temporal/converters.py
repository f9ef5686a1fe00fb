"""Choose an activity's data converter, and encode its failures with that."""

from typing import Any

from temporalio import converter, exceptions
from temporalio.api.failure.v1 import Failure
from temporalio.converter import DataConverter

from app_protos.errors import CallError, printable, shorten
from app_protos.formats import activity_info
from app_worker.app import App
from app_worker.runtime.link_call import LinkCall


def converter_of(app: App) -> DataConverter:
    client = app.temporal_client
    return app.data_converter or (client.data_converter if client else DataConverter.default)


def with_contexts(
    data: DataConverter, context: Any, info: dict[str, Any], for_heartbeats: bool = False
) -> DataConverter:
    """Tell the converter, and its external storage, which activity its payloads belong to."""
    if not getattr(data, "external_storage", None):
        return data.with_context(context)
    namespace = info["namespace"]
    target: Any
    if info.get("workflow_id") and not for_heartbeats:
        target = converter.StorageDriverWorkflowInfo(
            namespace=namespace,
            id=info["workflow_id"],
            type=info["workflow_type"],
            run_id=info["workflow_run_id"],
        )
    else:
        target = converter.StorageDriverActivityInfo(
            namespace=namespace,
            id=info["activity_id"],
            type=info["activity_type"],
            run_id=info.get("activity_run_id"),
        )
    store = converter.StorageDriverStoreContext
    known = activity_info.known_fields(store, {"namespace": namespace, "target": target})
    return data._with_contexts(context, store(**known))  # the SDK has no public way


async def fail_with(call: LinkCall, error: BaseException, data: DataConverter) -> None:
    """End the call with the failure that the SDK's worker would report for `error`."""
    failure = Failure()
    await data.encode_failure(error, failure)
    reason = "app_error" if isinstance(error, exceptions.FailureError) else "handler_error"
    # The error's own text stays in `details`, where the app's converter may have encrypted it.
    summary = CallError(reason, f"the activity raised {type(error).__name__}")
    if failure.ByteSize() > activity_info.PAYLOAD_LIMIT:
        failure.ClearField("cause")
        failure.ClearField("encoded_attributes")
        failure.application_failure_info.ClearField("details")
        failure.message = printable(shorten(failure.message, 64 * 1024))
        failure.stack_trace = "left out, with the details and the cause: the failure was over 2 MiB"
    summary.details = failure.SerializeToString()
    call.fail(summary)
