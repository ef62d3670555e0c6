// Calls a shelf through the generated TypeScript client, and prints each response's items.

import { ok } from "@oazapfts/runtime";
import { recommend, recommendToUser, type RecommendationResponse } from "./client.mts";

declare const process: { argv: string[] };

const options = { baseUrl: process.argv[2], headers: { authorization: "Bearer api-key" } };
const responses: RecommendationResponse[] = [
  await ok(recommendToUser({ userId: "a/b c", shelf: "home" }, options)),
  await ok(recommend({ recommendationRequest: { user_id: "a/b c", shelf: "home" } }, options)),
];
for (const response of responses) console.log(JSON.stringify(response.items));
