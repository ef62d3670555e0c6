-- Returns, for the records at each key, their length and the last record. Every append changes them.

local fingerprints = {}
for index, key in ipairs(KEYS) do
  local length = struct.pack("<I4", redis.call("STRLEN", key))
  fingerprints[index] = length .. redis.call("GETRANGE", key, -20, -1)
end
return fingerprints
