-- Adds one worker's buffer to the activity log.
-- KEYS: the worker's idempotency token, the erasure generation, the recent events, other sorted sets.
-- ARGV: token, generation, then for each set the JSON of {command, max size, {{score, member}...}}.
local is_retry = redis.call("SET", KEYS[1], ARGV[1], "EX", 3600, "GET") == ARGV[1]
local is_generation_current = redis.call("GET", KEYS[2]) == ARGV[2]
for index = 3, #KEYS do
  local key, command, max_size, entries = KEYS[index], unpack(cjson.decode(ARGV[index]))
  if #entries > 0 and (index == 3 and is_generation_current or index > 3 and not is_retry) then
    for _, entry in ipairs(entries) do redis.call(command, key, unpack(entry)) end
    redis.call("ZREMRANGEBYRANK", key, 0, -max_size - 1)
    redis.call("EXPIRE", key, 2 * 86400)
  end
end
return is_generation_current
