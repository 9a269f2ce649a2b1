-- As much of Redis as the scripts use, for running them inside a process; see proxy/store/memory.py.
-- Values are kept as Redis would return them: text, or tables of text.
local clock, decode_json, publish = ...

local data, expiries, commands = {}, {}, {}

local function text_of(value)
  return type(value) == 'number' and string.format('%.17g', value) or value
end

local function find(name)
  if expiries[name] and expiries[name] <= clock() then
    data[name], expiries[name] = nil, nil
  end
  return data[name]
end

-- Hashes, sets and sorted sets are {items, size}. Like Redis's, they exist only while they have items.
local EMPTY = { items = {}, size = 0, order = {} }

local function put(name, item, value)
  local table_ = find(name) or { items = {}, size = 0 }
  local added = (value and 1 or 0) - (table_.items[item] and 1 or 0)
  table_.items[item], table_.size = value, table_.size + added
  if table_.size > 0 then
    data[name] = table_
  else
    data[name], expiries[name] = nil, nil
  end
  return math.abs(added)
end

local function get(name, item)
  return (find(name) or EMPTY).items[text_of(item)]
end

local function listed(name, with_items, with_values)
  local list = {}
  for item, value in pairs((find(name) or EMPTY).items) do
    list[#list + 1] = with_items and item or nil
    list[#list + 1] = with_values and value or nil
  end
  return list
end

local function remove(name, ...)
  local count = 0
  for _, item in ipairs({ ... }) do
    count = count + put(name, text_of(item), nil)
  end
  return count
end

local function size(name)
  return (find(name) or EMPTY).size
end

-- Keys

function commands.TIME()
  local now = clock()
  return { text_of(math.floor(now)), text_of(math.floor(now % 1 * 1e6)) }
end

function commands.PUBLISH(channel)
  publish(channel)
  return 0
end

function commands.EXISTS(name)
  return find(name) and 1 or 0
end

function commands.DEL(...)
  local count = 0
  for _, name in ipairs({ ... }) do
    count, data[name], expiries[name] = count + commands.EXISTS(name), nil, nil
  end
  return count
end

function commands.RENAME(name, new_name)
  data[new_name], data[name] = data[name], nil
end

function commands.PEXPIRE(name, milliseconds)
  expiries[name] = data[name] and clock() + milliseconds / 1000
end

function commands.GET(name)
  return find(name) or false
end

function commands.SET(name, value, _, milliseconds)
  data[name] = value
  commands.PEXPIRE(name, milliseconds)
end

function commands.KEYS()
  local names = {}
  for name in pairs(data) do
    names[#names + 1] = find(name) and name
  end
  return names
end

function commands.FLUSHALL()
  data, expiries = {}, {}
end

-- Hashes and sets

function commands.HGET(name, field)
  return get(name, field) or false
end

function commands.HMGET(name, ...)
  local values, items = { ... }, (find(name) or EMPTY).items
  for i = 1, #values do
    values[i] = items[values[i]] or false
  end
  return values
end

function commands.HSET(name, ...)
  local flat, count = { ... }, 0
  for i = 1, #flat, 2 do
    count = count + put(name, text_of(flat[i]), text_of(flat[i + 1]))
  end
  return count
end

function commands.HINCRBY(name, field, change)
  local total = (get(name, field) or 0) + change
  put(name, field, text_of(total))
  return total
end

function commands.HEXISTS(name, field)
  return get(name, field) and 1 or 0
end

function commands.SADD(name, member)
  return put(name, member, true)
end

function commands.HGETALL(name) return listed(name, true, true) end
function commands.HKEYS(name) return listed(name, true) end
function commands.HVALS(name) return listed(name, false, true) end

commands.UNLINK, commands.HINCRBYFLOAT = commands.DEL, commands.HINCRBY
commands.SMEMBERS, commands.SISMEMBER = commands.HKEYS, commands.HEXISTS
commands.HDEL, commands.SREM, commands.HLEN, commands.ZCARD = remove, remove, size, size

-- Sorted sets. Most are never read in order, so the list `order` is kept only once one has been.

local function in_order(name)
  local set = find(name) or EMPTY
  if not set.order then
    local scores = set.items
    set.order = listed(name, true)
    table.sort(set.order, function(a, b) return scores[a] < scores[b] or (scores[a] == scores[b] and a < b) end)
  end
  return set
end

-- How many members come before this score and member.
local function rank_of(set, score, member)
  local low, high = 0, #set.order
  while low < high do
    local middle = math.floor((low + high) / 2)
    local other = set.order[middle + 1]
    if set.items[other] < score or (set.items[other] == score and other < member) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

local function put_in_order(name, member, score)
  local set = find(name)
  if set and set.order and set.items[member] ~= score then
    if set.items[member] then
      table.remove(set.order, rank_of(set, set.items[member], member) + 1)
    end
    if score then
      table.insert(set.order, rank_of(set, score, member) + 1, member)
    end
  end
  return put(name, member, score)
end

local function slice(set, first, last, with_scores)
  local page = {}
  for rank = first, math.min(last, set.size - 1) do
    local member = set.order[rank + 1]
    page[#page + 1] = member
    page[#page + 1] = with_scores and text_of(set.items[member]) or nil
  end
  return page
end

-- The first and the last rank within these scores. Only the lower one may be excluded, by a '('.
local function ranks_within(set, low, high)
  local above = string.match(low, '^%((.*)')
  return rank_of(set, tonumber(above or low), above and '\255' or ''), rank_of(set, tonumber(high), '\255') - 1
end

function commands.ZADD(name, score, member)
  return put_in_order(name, member, tonumber(score))
end

function commands.ZINCRBY(name, change, member)
  put_in_order(name, member, (get(name, member) or 0) + change)
  return commands.ZSCORE(name, member)
end

function commands.ZREM(name, member)
  return put_in_order(name, member, nil)
end

function commands.ZSCORE(name, member)
  return text_of(get(name, member) or false)
end

function commands.ZRANK(name, member)
  return rank_of(in_order(name), get(name, member), member)
end

function commands.ZCOUNT(name, low, high)
  local first, last = ranks_within(in_order(name), low, high)
  return last - first + 1
end

function commands.ZRANGE(name, first, last, with_scores)
  local set = in_order(name)
  first, last = tonumber(first), tonumber(last)
  return slice(set, first < 0 and math.max(0, set.size + first) or first, last < 0 and set.size + last or last, with_scores)
end

function commands.ZREVRANGE(name, _, _, with_scores)
  return commands.ZRANGE(name, -1, -1, with_scores)
end

function commands.ZRANGEBYSCORE(name, low, high, with_scores, _, _, count)
  local first, last = ranks_within(in_order(name), low, high)
  return slice(in_order(name), first, math.min(last, first + (count or math.huge) - 1), with_scores)
end

-- Only as: name '(member' + LIMIT 0 count
function commands.ZRANGEBYLEX(name, after, _, _, _, count)
  local first = rank_of(in_order(name), 0, string.sub(after, 2) .. '\1')
  return slice(in_order(name), first, first + count - 1)
end

-- Only as: target 2 members scores WEIGHTS 0 1
function commands.ZINTERSTORE(target, _, members, scores)
  local kept = listed(members, true)
  commands.DEL(target)
  for _, member in ipairs(kept) do
    put(target, member, get(scores, member))
  end
  return size(target)
end

-- Lists

function commands.LPUSH(name, value)
  data[name] = data[name] or {}
  table.insert(data[name], 1, value)
end

function commands.LRANGE(name, _, last)
  return { unpack(data[name] or {}, 1, math.min(last + 1, #(data[name] or {}))) }
end

function commands.LTRIM(name, first, last)
  data[name] = commands.LRANGE(name, first, last)
end

-- What a script sees

local function escaped(character)
  return string.format('\\u%04x', string.byte(character))
end

local function encode_json(value)
  if type(value) == 'string' then
    return '"' .. string.gsub(value, '[%c"\\]', escaped) .. '"'
  elseif type(value) ~= 'table' then
    return tostring(value)
  end
  local parts, is_list = {}, value[1] ~= nil
  for name, each in pairs(value) do
    parts[#parts + 1] = is_list and encode_json(each) or encode_json(name) .. ':' .. encode_json(each)
  end
  return (is_list and '[' or '{') .. table.concat(parts, ',') .. (is_list and ']' or '}')
end

local function call(command, ...)
  return commands[command](...)
end

redis = { call = call, pcall = call, error_reply = function(text) return { err = text } end }
cjson = { encode = encode_json, decode = function(text) return decode_json(text) end }

-- In Redis's protocol, so that a result is converted as Redis converts it.
local function reply(value)
  if type(value) == 'string' then
    return '$' .. #value .. '\r\n' .. value .. '\r\n'
  elseif type(value) ~= 'table' then
    return value and string.format(':%d\r\n', tonumber(value) or 1) or '$-1\r\n'
  elseif value.err then
    return '-' .. string.gsub(value.err, '%s', ' ') .. '\r\n'
  end
  local parts = {}
  for i, each in ipairs(value) do
    parts[i] = reply(each)
  end
  return '*' .. #parts .. '\r\n' .. table.concat(parts)
end

return function(script, ...)
  ARGV = { ... }
  local is_done, result = pcall(script)
  return reply(not is_done and { err = tostring(result) } or result)
end
