"""One typed JSON handler, which apps/routes.py serves with FastAPI too."""

from pydantic import BaseModel

from app_worker import App


class Order(BaseModel):
    item: str
    count: int
    price: float


class Total(BaseModel):
    item: str
    total: float


app = App()


@app.handler
async def total(order: Order) -> Total:
    return Total(item=order.item, total=order.count * order.price)
