"""A minimal reference service: FastAPI, with one Redis list per user.

It takes any scorer, so the plain build and RePlay share the same route.
"""

import argparse
from collections.abc import Callable

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from redis.asyncio import Redis

ScoreFunction = Callable[[list[int]], np.ndarray]  # history, oldest first -> scores [items]

parser = argparse.ArgumentParser()
parser.add_argument("--redis", required=True)
parser.add_argument("--items", type=int, required=True, help="ids are 1 to this")
parser.add_argument("--port", type=int, required=True)


class ReferenceEvent(BaseModel):
    user_id: str
    item_id: int


def run_server(score_items: ScoreFunction, options: argparse.Namespace) -> None:
    app = FastAPI()
    redis = Redis.from_url(options.redis)

    @app.get("/readyz")  # also the empty route
    async def get_empty():
        return {}

    @app.get("/recommend/{user}")
    async def get_recommendations(user: str, k: int = 10):
        history = [int(item) for item in await redis.lrange(f"plain:{user}", 0, -1)]
        scores = score_items(history)
        scores[[0, *history]] = -np.inf
        top = np.argpartition(-scores, k)[:k]
        top = top[np.argsort(-scores[top])]
        return {"items": [{"item_id": str(item), "score": float(scores[item])} for item in top]}

    @app.post("/events")
    async def post_event(event: ReferenceEvent):
        await redis.rpush(f"plain:{event.user_id}", event.item_id)
        return {"accepted": 1}

    uvicorn.run(app, port=options.port, log_level="warning", access_log=False)
