"""Every failure as a problem document."""

from shardwell.network.http import request_id
from shardwell.protocol.errors import ShardwellError
from shardwell_server.api.call import Call

MEDIA_TYPE = "application/problem+json"

_HEADERS = {
    "busy": [(b"retry-after", b"1")],
    "unauthorized": [(b"www-authenticate", b'Bearer realm="shardwell", Basic realm="shardwell"')],
}


async def refuse(call: Call, error: ShardwellError) -> None:
    call.error = problem = error.to_problem()  # not the exception, whose frames hold the body
    problem.request_id = request_id.get()
    call.more_headers += _HEADERS.get(error.code, ())
    body = problem.model_dump_json(exclude_none=True).encode()
    await call.answer(problem.status, MEDIA_TYPE.encode(), [memoryview(body)])
