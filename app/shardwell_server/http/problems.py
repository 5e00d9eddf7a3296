"""Sends an error as an RFC 9457 problem document."""

from shardwell.protocol.errors import ShardwellError
from shardwell.transport.http import request_id
from shardwell_server.http.call import HttpCall

MEDIA_TYPE = "application/problem+json"

_HEADERS = {
    "busy": [(b"retry-after", b"1")],
    "unauthorized": [(b"www-authenticate", b'Bearer realm="shardwell", Basic realm="shardwell"')],
}


async def send_error(call: HttpCall, error: ShardwellError) -> None:
    call.error = problem = error.to_problem()  # the exception's traceback would hold the body
    problem.request_id = request_id.get()
    call.response_headers += _HEADERS.get(error.code, ())
    body = problem.model_dump_json(exclude_none=True).encode()
    await call.respond(problem.status, MEDIA_TYPE.encode(), [memoryview(body)])
