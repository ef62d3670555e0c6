-- Runs conditional steps atomically, and returns the 0-based indices of those that completed.
--
-- ARGV[1] is JSON: a list of steps, each a list of [expected reply, command, key index, ...].
-- A step ends at the first command whose reply is not the expected one; null accepts any reply,
-- also an error, so that a counter that would overflow does not block the others.

local function run_step(step)
  for _, command in ipairs(step) do
    local reply = redis.pcall(command[2], KEYS[command[3]], unpack(command, 4))
    if command[1] ~= cjson.null and reply ~= command[1] then return false end
  end
  return true
end

local completed = {}
for index, step in ipairs(cjson.decode(ARGV[1])) do
  if run_step(step) then completed[#completed + 1] = index - 1 end
end
return completed
