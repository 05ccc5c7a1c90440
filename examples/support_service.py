"""A support service whose refunds wait for approval, through any crash or redeploy.

    uvicorn support_service:app --workers 2 --timeout-graceful-shutdown 5

Every process is both a web server and a worker. Put your own authentication in front of it.
"""

import json
from contextlib import asynccontextmanager

import anyio
from fastapi import Body, FastAPI, Header
from fastapi.responses import JSONResponse, StreamingResponse

from harness_host import DEFER, Host, errors, tool


@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order in full."""
    with open("refunds.txt", "a") as ledger:
        print(order, file=ledger)
    return f"Order {order} is refunded."


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with host, anyio.create_task_group() as group:
        group.start_soon(host.work)
        yield
        await host.aclose(drain=20)


host = Host(tools=[refund], approve=DEFER)
app = FastAPI(lifespan=lifespan)
app.add_exception_handler(errors.InputError, lambda _, error: JSONResponse(str(error), 400))


@app.post("/customers/{customer}/messages", status_code=202)
async def post(customer: str, text: str = Body(embed=True), idempotency_key: str = Header()):
    return {"id": (await host.session(customer).submit(text, idempotency_key=idempotency_key)).id}


@app.get("/turns/{id}/events")
async def read_events(id: str, after: int = 0):
    log = (await host.turn(id)).events(after)
    lines = (json.dumps({"seq": seq, **event.to_dict()}) + "\n" async for seq, event in log)
    return StreamingResponse(lines, media_type="application/x-ndjson")


@app.get("/approvals")
async def list_approvals():
    return [request.to_dict() for request in await host.requests()]


@app.post("/approvals/{id}")
async def answer(id: str, approved: bool = Body(embed=True)):
    return {"accepted": await host.answer(id, approved)}
