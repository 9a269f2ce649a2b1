-- A table of the most recently written entries: two hashes, of which the older is dropped
-- whenever the newer has grown to half of the table's size.
--include lib/call

local function read_recent(name, fields)
  local values = redis.call('HMGET', key(name), unpack(fields))
  local older
  for i, value in ipairs(values) do
    if not value then
      older = older or redis.call('HMGET', key(name, 'old'), unpack(fields))
      values[i] = older[i]
    end
  end
  return values
end

-- `entries` is a flat list of fields and values.
local function write_recent(name, entries, size)
  local newer, older = key(name), key(name, 'old')
  if redis.call('HSET', newer, unpack(entries)) > 0 and redis.call('HLEN', newer) >= size / 2 then
    redis.call('UNLINK', older)
    redis.call('RENAME', newer, older)
  end
end
