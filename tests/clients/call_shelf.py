"""Calls a shelf through the generated Python client, and prints each response's items."""

import json
import sys

from generated_client import AuthenticatedClient
from generated_client.api.lists import recommend, recommend_to_user
from generated_client.models import RecommendationRequest

client = AuthenticatedClient(base_url=sys.argv[1], token="api-key")
for response in (
    recommend_to_user.sync("a/b c", client=client, shelf="home"),
    recommend.sync(client=client, body=RecommendationRequest(user_id="a/b c", shelf="home")),
):
    print(json.dumps([item.to_dict() for item in response.items]))
