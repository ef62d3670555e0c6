-- The atomic steps of item_log.py. Each is safe to repeat.
-- KEYS: the log, the published snapshot's descriptor, and the chunks of a new and an old snapshot.
-- ARGV: the name of an operation, then its arguments.

local log, descriptor, chunks, old_chunks = unpack(KEYS)
local operations = {}

-- The log always ends with an empty entry, which idle readers can poll cheaply.
function operations.append(batch)
  if batch ~= "" then redis.call("XADD", log, "*", "batch", batch) end
  return redis.call("XADD", log, "*", "batch", "")
end

-- Chunks expire unless `publish` follows, so a killed upload is cleaned up.
function operations.add_chunk(number, content, ttl_seconds)
  redis.call("HSET", chunks, number, content)
  return redis.call("EXPIRE", chunks, ttl_seconds)
end

-- Compare-and-set. The log is trimmed only here, and only of entries that the snapshot includes.
function operations.publish(expected, new, chunk_count, log_offset)
  local current = redis.call("GET", descriptor) or ""
  if current == new then return 1 end
  if current ~= expected
    or redis.call("HLEN", chunks) ~= tonumber(chunk_count)
    or #redis.call("XRANGE", log, log_offset, log_offset) == 0
  then return 0 end
  redis.call("PERSIST", chunks)
  redis.call("SET", descriptor, new)
  redis.call("UNLINK", old_chunks)
  redis.call("XTRIM", log, "MINID", log_offset)
  return 1
end

function operations.abandon(new)
  if redis.call("GET", descriptor) ~= new then redis.call("UNLINK", chunks) end
  return 1
end

return operations[ARGV[1]](unpack(ARGV, 2))
