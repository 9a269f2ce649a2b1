local util = { NONE = {} }

-- Lua would write a large number with an exponent, and Redis is slow at writing any.
function util.whole(number)
  return string.format('%d', number)
end

function util.read_hash(key)
  local flat, hash = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do
    hash[flat[i]] = flat[i + 1]
  end
  return hash
end

-- A list of texts that can also be asked for its members.
function util.set_of(list)
  local set = {}
  for i, item in ipairs(list) do
    set[i], set[item] = item, true
  end
  return set
end

-- Not every JSON library takes an empty table for an object.
function util.encode_object(object)
  return next(object) and cjson.encode(object) or '{}'
end

-- What pcall has caught. Some versions of Redis raise a table.
function util.text_of(problem)
  return tostring(type(problem) == 'table' and problem.err or problem)
end

return util
