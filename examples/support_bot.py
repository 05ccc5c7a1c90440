"""A support bot with two tools and an approval policy.

    echo "Please refund order 7" | python examples/support_bot.py CUSTOMER

Each line of input is one message. The conversation with a customer outlives the process.
"""

import sys

import anyio

from harness_host import ApprovalRequest, Host, HostError, TurnContext, tool

ORDERS = {
    7: {"customer": "c-100", "status": "shipped", "price": 19},
    8: {"customer": "c-100", "status": "packing", "price": 450},
}
REFUND_LIMIT = 50


def find_order(order_id: int, context: TurnContext) -> dict:
    order = ORDERS.get(order_id)
    if order is None or order["customer"] != context.session:
        raise LookupError(f"this customer has no order {order_id}")
    return order


@tool(replay_safe=True)
async def order_status(order_id: int, context: TurnContext) -> dict:
    """Look up one of the customer's orders."""
    return find_order(order_id, context)


@tool(needs_approval=True)
async def refund(order_id: int, context: TurnContext) -> str:
    """Refund one of the customer's orders in full."""
    find_order(order_id, context)["status"] = "refunded"
    return f"order {order_id} is refunded"


async def approve(request: ApprovalRequest) -> bool:
    """Small refunds go through. Everything else, shell commands included, is refused."""
    order = ORDERS.get(request.arguments.get("order_id"))
    return request.tool == "refund" and order is not None and order["price"] <= REFUND_LIMIT


async def main(customer: str) -> None:
    instructions = "You answer the customers of a small shop. Be brief."
    async with Host(
        tools=[order_status, refund], approve=approve, instructions=instructions
    ) as host:
        session = host.session(customer, channel="stdin")
        async for message in anyio.wrap_file(sys.stdin):
            try:
                print((await session.run(message)).text)
            except HostError as error:
                print(f"{error.kind}: {error}", file=sys.stderr)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
