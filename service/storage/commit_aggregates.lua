-- Compare-and-set for the aggregates: runs commands only if no other aggregator has committed since
-- this one read the state. Returns 1 if it ran them.
--
-- KEYS: the aggregator's state, then every other key that the commands name.
-- ARGV: the version that was read, then for each command its length and its arguments.

if (redis.call("HGET", KEYS[1], "version") or "0") ~= ARGV[1] then return 0 end
redis.call("HINCRBY", KEYS[1], "version", 1)

local index = 2
while index <= #ARGV do
  local last = index + ARGV[index]
  -- A counter that would overflow keeps its value, and does not abort the other commands.
  local run_command = ARGV[index + 1] == "HINCRBY" and redis.pcall or redis.call
  run_command(unpack(ARGV, index + 1, last))
  index = last + 1
end
return 1
