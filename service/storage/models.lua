-- The atomic operations of model_store.py. Each is idempotent, and returns 0 if it is refused.
-- KEYS: the activation state; the index of file lists by version ("" if corrupt); a bundle's chunks.
-- ARGV: the operation, the version, then the operation's arguments.
local state_key, index_key, chunks_key = KEYS[1], KEYS[2], KEYS[3]
local operation, version = ARGV[1], ARGV[2]
local file_list = redis.call("HGET", index_key, version) or ""
local is_complete = file_list ~= ""

if operation == "add_chunk" then -- name, content, TTL in seconds: an abandoned upload expires
  if is_complete then return 0 end
  redis.call("HSET", chunks_key, ARGV[3], ARGV[4])
  redis.call("EXPIRE", chunks_key, ARGV[5])
elseif operation == "commit" and not is_complete then -- file list, chunk count
  if redis.call("HLEN", chunks_key) ~= tonumber(ARGV[4]) then return 0 end
  redis.call("PERSIST", chunks_key)
  redis.call("HSET", index_key, version, ARGV[3])
elseif operation == "abort" and not is_complete then
  redis.call("UNLINK", chunks_key)
elseif operation == "mark_corrupt" then -- the file list that the chunks did not match
  if file_list ~= ARGV[3] then return 0 end
  redis.call("UNLINK", chunks_key)
  redis.call("HSET", index_key, version, "")
elseif operation == "delete" then
  local state = redis.call("GET", state_key)
  if state and cjson.decode(state).versions[1] == version then return 0 end
  redis.call("UNLINK", chunks_key)
  redis.call("HDEL", index_key, version)
elseif operation == "activate" then -- expected state, new state
  local state = redis.call("GET", state_key) or ""
  if state == ARGV[4] then return 1 end
  if state ~= ARGV[3] or not is_complete then return 0 end
  redis.call("SET", state_key, ARGV[4])
end
return 1
