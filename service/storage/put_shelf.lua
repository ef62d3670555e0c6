-- Sets a shelf's JSON, or deletes the shelf if the JSON is empty.
-- KEYS: the hash of shelves, its revision.
-- ARGV: name, JSON, new revision, maximum shelf count and, for compare-and-set, the expected JSON.
local current = redis.call("HGET", KEYS[1], ARGV[1]) or ""
if current == ARGV[2] then return "ok" end -- also a retry of this command
if ARGV[5] and current ~= ARGV[5] then return "conflict" end
if current == "" and redis.call("HLEN", KEYS[1]) >= tonumber(ARGV[4]) then return "full" end
if ARGV[2] == "" then
  redis.call("HDEL", KEYS[1], ARGV[1])
else
  redis.call("HSET", KEYS[1], ARGV[1], ARGV[2])
end
redis.call("SET", KEYS[2], ARGV[3])
return "ok"
