-- Records what an engine says of itself. Requests that it has beyond ours count against it in its
-- pools, once two readings in a row have shown them.
--
-- Input:  address
--         reading  the Reading of proxy/core/backend.py
--         ranks    the same for each data-parallel rank, if it has several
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
local function kv_limit(reading, load, limit)
  local usage = reading.kv_usage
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

-- Scripts of the first release end leases without taking them off their ranks.
local function have_leaked(ranks)
  local total = 0
  for _, rank in ipairs(ranks) do
    total = total + rank.load
  end
  return total > load
end

local function count_ranks_anew(known, count)
  local ranks = {}
  for i = 1, count do
    ranks[i] = known[i] or new_rank(address, i - 1)
    ranks[i].load, ranks[i].requests, ranks[i].backlog = 0, 0, 0
  end
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    for _, lease in ipairs(redis.call('HVALS', key('leases', id))) do
      for _, charge in pairs(string.find(lease, address, 1, true) and cjson.decode(lease) or NONE) do
        if charge.backend == address and charge.incarnation == backend.incarnation then
          charge_rank(ranks, charge, 1)
        end
      end
    end
  end
  return ranks
end

-- As JSON text. An engine that says nothing keeps its ranks.
local function ranks_now()
  if not input.ranks then
    return reading.running and '' or backend.ranks or ''
  end
  local ranks = stats_of(address).ranks or NONE
  if #ranks ~= #input.ranks or have_leaked(ranks) then
    ranks = count_ranks_anew(ranks, #input.ranks)
  end
  for i, rank in ipairs(ranks) do
    rank.kv_limit = math.floor(kv_limit(input.ranks[i], rank.load, rank.kv_limit))
  end
  return cjson.encode(ranks)
end

redis.call('HSET', key('backend', address), 'reading', cjson.encode(reading),
  'excess', backend.excess, 'usual_load', backend.usual_load, 'peak', backend.inflight - backend.holding,
  'capacity', reading.capacity or backend.capacity, 'cache', backend.cache,
  'kv_limit', whole(kv_limit(reading, load, tonumber(backend.kv_limit) or 0)), 'ranks', ranks_now())
forget_stats(address)
score_in_pools(stats_of(address))
