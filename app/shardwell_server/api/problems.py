"""Every failure, FastAPI's own included, as a problem document."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from shardwell.network.http import request_id
from shardwell.protocol.errors import InvalidInputError, NotFoundError, ShardwellError

MEDIA_TYPE = "application/problem+json"

_HEADERS = {
    "busy": {"retry-after": "1"},
    "unauthorized": {"www-authenticate": 'Bearer realm="shardwell", Basic realm="shardwell"'},
}


def problem_response(error: ShardwellError, scope: Scope) -> Response:
    problem = error.to_problem()
    problem.request_id = request_id.get()
    scope["error"] = problem  # not the exception, whose frames hold the scope and the body
    body = problem.model_dump_json(exclude_none=True)
    return Response(body, problem.status, _HEADERS.get(error.code), MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(ShardwellError)
    async def refused(request: Request, error: ShardwellError) -> Response:
        return problem_response(error, request.scope)

    @app.exception_handler(404)
    async def no_route(request: Request, _: HTTPException) -> Response:
        return problem_response(NotFoundError("there is no such route: see /docs"), request.scope)

    @app.exception_handler(405)
    async def no_method(request: Request, error: HTTPException) -> Response:
        refusal = InvalidInputError("this route takes another method", "method_not_allowed")
        response = problem_response(refusal, request.scope)
        response.headers.update(error.headers or {})
        return response
