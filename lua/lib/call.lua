-- Every script is called as: EVALSHA sha <keys, which it ignores> <key prefix> <replica> <generation> <JSON input>
local prefix, replica, generation = ARGV[1], ARGV[2], tonumber(ARGV[3])
local input = cjson.decode(ARGV[4])

local function key(name, id)
  return id and prefix .. ':' .. name .. ':' .. id or prefix .. ':' .. name
end

-- Lua would write a large number with an exponent, and Redis is slow at writing any.
local function whole(number)
  return string.format('%d', number)
end

local function read_hash(name)
  local flat, hash = redis.call('HGETALL', name), {}
  for i = 1, #flat, 2 do
    hash[flat[i]] = flat[i + 1]
  end
  return hash
end

local function set_of(list)
  local set = {}
  for _, item in ipairs(list) do
    set[item] = true
  end
  return set
end

-- What pcall has caught. Some versions of Redis raise a table.
local function text_of(problem)
  return tostring(type(problem) == 'table' and problem.err or problem)
end

-- Tells the replicas, and keeps the last 200 for people.
-- pcall, because an ACL that forbids the channel must not stop a change halfway.
local function publish(event)
  redis.pcall('PUBLISH', key('events'), cjson.encode(event))
  event.time = tonumber(redis.call('TIME')[1])
  redis.call('LPUSH', key('recent', 'events'), cjson.encode(event))
  redis.call('LTRIM', key('recent', 'events'), 0, 199)
end
