"""Every failure, FastAPI's own included, as a problem document."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from shardwell.protocol.errors import InvalidInputError, NotFoundError, ShardwellError

MEDIA_TYPE = "application/problem+json"


def problem_response(error: ShardwellError) -> Response:
    problem = error.to_problem()
    headers = {"retry-after": "1"} if problem.status == 503 else None
    body = problem.model_dump_json(exclude_none=True)
    return Response(body, problem.status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(ShardwellError)
    async def refused(_: Request, error: ShardwellError) -> Response:
        return problem_response(error)

    @app.exception_handler(404)
    async def no_route(request: Request, _: HTTPException) -> Response:
        return problem_response(NotFoundError("there is no such route: see /docs"))

    @app.exception_handler(405)
    async def no_method(request: Request, error: HTTPException) -> Response:
        response = problem_response(
            InvalidInputError(f"this route does not take {request.method}", "method_not_allowed")
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        detail = f"it failed with {type(error).__name__}: its log has the details"
        return problem_response(ShardwellError(detail))
