"""A FastAPI app, for uvicorn and for the supervisor alike."""

from fastapi import FastAPI, Request, Response

from benchmarks.apps.typed import total

app = FastAPI()
app.post("/total")(total)


@app.post("/echo")
async def echo(request: Request) -> Response:
    return Response(await request.body())
