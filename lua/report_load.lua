-- Records what an engine says of itself. Requests that it has beyond ours count against it in its
-- pools, once two readings in a row have shown them.
--
-- Input:  address
--         reading  the Reading of proxy/core/backend.py
-- Result: nil
--include lib/fence
--include lib/fleet/speed

local USABLE_MEMORY = 0.88 -- the rest is for answers to grow into, and for the load that is on its way

local address, reading = input.address, input.reading

local backend = read_backend(address)
if not backend or backend.state == 'removed' then
  return nil
end

-- Against the most that we had there since the last reading, so that its age does not matter.
local before, load = cjson.decode(backend.reading), load_of(backend)
reading.surplus = math.max(0, (reading.running or 0) + (reading.waiting or 0) - backend.peak)
backend.excess = math.min(reading.surplus, before.surplus or 0)

-- Nothing is known of other people's requests, so they are taken to be like ours.
if tonumber(backend.inflight) > 0 then
  backend.usual_load = math.ceil(load / backend.inflight)
elseif backend.usual_load == '0' then
  backend.usual_load = backend.role == 'prefill' and 200 or 1000
end

if reading.tokens_seen and before.tokens_seen then
  reading.is_moving = reading.tokens_seen > before.tokens_seen
end
reading.tokens_seen = reading.tokens_seen or before.tokens_seen
if (reading.tokens_seen or 0) < (before.tokens_seen or 0) then -- it has restarted
  forget_cache(backend)
  fade_speed(address, 0)
elseif backend.inflight == '0' and backend.learned and backend.learned ~= '{}' then
  fade_speed(address, KEPT_PER_IDLE_READING)
end

-- The load at which its KV memory is full. Load only estimates tokens, and knows neither long
-- answers nor shared prefixes, so the engine's own figure corrects it.
local function kv_limit()
  local usage, limit = reading.kv_usage, tonumber(backend.kv_limit) or 0
  if not (usage and reading.capacity) then
    return 0
  end
  limit = limit > 0 and limit or reading.capacity
  -- Far from either limit, too much of the load is still at its prefillers.
  if load == 0 or (reading.running or 0) == 0 or (usage < 0.7 and load < 0.8 * limit) then
    return limit + (reading.capacity - limit) / 100
  end
  local in_memory = usage > 0.8 and reading.running / (reading.running + (reading.waiting or 0)) or 1
  local estimate = math.max(load * in_memory * USABLE_MEMORY / math.max(usage, 0.2), reading.capacity / 50)
  return limit + (estimate - limit) / 4
end

redis.call('HSET', key('backend', address), 'reading', cjson.encode(reading),
  'excess', backend.excess, 'usual_load', backend.usual_load, 'peak', backend.inflight - backend.holding,
  'capacity', reading.capacity or backend.capacity, 'cache', backend.cache, 'kv_limit', whole(kv_limit()))
forget_stats(address)
score_in_pools(stats_of(address))
