-- A table of the most recently written entries: two hashes, of which the older is dropped
-- whenever the newer has grown to half of the table's size.
local recent = {}

function recent.read(key, fields)
  local values, older = redis.call('HMGET', key, unpack(fields)), nil
  for i, value in ipairs(values) do
    if not value then
      older = older or redis.call('HMGET', key .. ':old', unpack(fields))
      values[i] = older[i]
    end
  end
  return values
end

-- `entries` is a flat list of fields and values.
function recent.write(key, entries, size)
  if redis.call('HSET', key, unpack(entries)) > 0 and redis.call('HLEN', key) >= size / 2 then
    redis.call('UNLINK', key .. ':old')
    redis.call('RENAME', key, key .. ':old')
  end
end

return recent
