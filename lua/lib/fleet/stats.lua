-- The fleet in Redis, as the rules of lib/scheduling read it.
--include lib/fleet/pool
--include lib/fleet/ranks
--include lib/scheduling/request
--export stats_of, forget_stats, key_of, fleet

-- A backend's stats are the part of its record that requests need, read at most once in a script.
local cached_stats = {}
local empty_pools = {} -- as those of mixed backends mostly are

-- A set of models that asks the pools, since reading a long list would cost more than a placement.
local IN_POOLS = {
  __index = function(models, name)
    local backend = models[1]
    return backend.has_adapters and redis.call('ZSCORE', pool_key(backend.role, name), backend.address)
  end,
}

local function read_models(backend, listing)
  local base = string.match(listing, '^%["([^"\\]*)"') or cjson.decode(listing)[1]
  backend.listing, backend.base, backend.has_adapters = listing, base, base and #listing > #base + 4
  backend.models = setmetatable({ backend, [base or false] = true }, IN_POOLS)
end

local function read_stats(address)
  local record = key('backend', address)
  local incarnation, url, role, state, models, group, weight, inflight, holding, peak, excess,
    usual_load, cache, written, capacity, backlog, busy_until, longest_at, longest, slowness, decode_slowness,
    hit_rate, kv_limit, ranks = unpack(redis.call('HMGET', record,
    'incarnation', 'url', 'role', 'state', 'models', 'group', 'weight', 'inflight', 'holding', 'peak', 'excess',
    'usual_load', 'cache', 'written', 'capacity', 'backlog', 'busy_until', 'longest_at', 'longest',
    'slowness', 'decode_slowness', 'hit_rate', 'kv_limit', 'ranks'))
  local backend = {
    address = address, name = address, incarnation = incarnation, url = url, role = role, state = state,
    key = record, group = group, weight = tonumber(weight),
    load = role and tonumber(redis.call('ZSCORE', key('load', role), address)) or 0,
    -- A prefiller that only holds a request's KV has room for another.
    requests = (inflight or 0) - (holding or 0), holding = tonumber(holding) or 0,
    peak = tonumber(peak) or 0, excess = tonumber(excess) or 0, usual_load = tonumber(usual_load) or 0,
    cache = cache, written = tonumber(written) or 0, capacity = tonumber(capacity) or 0,
    backlog = tonumber(backlog) or 0, busy_until = tonumber(busy_until) or 0, longest_at = tonumber(longest_at) or 0,
    longest = tonumber(longest) or 0, slowness = tonumber(slowness) or 1, decode_slowness = tonumber(decode_slowness) or 1,
    hit_rate = tonumber(hit_rate) or 1, kv_limit = tonumber(kv_limit) or 0,
  }
  -- Scripts of the first release end leases without taking their work off.
  backend.backlog = backend.requests > 0 and backend.backlog or 0
  read_models(backend, models or '[]')
  if ranks and ranks ~= '' then
    backend.ranks = cjson.decode(ranks)
    link_ranks(backend)
  end
  return backend
end

local function stats_of(address)
  cached_stats[address] = cached_stats[address] or read_stats(address)
  return cached_stats[address]
end

-- For whoever changes a record, or the config.
local function forget_stats(address)
  cached_stats[address], empty_pools = nil, {}
end

local function key_of(pool)
  pool.key = pool.key or (pool.is_adapter and (adapters_lag or has_stale_pools) and current_pool_key(pool))
    or pool_key(pool.role, pool.model, pool.group)
  return pool.key
end

local fleet = { backend = stats_of }

function fleet.range(pool, first, count)
  local page = empty_pools[key_of(pool)]
    or redis.call('ZRANGE', pool.key, whole(first), whole(first + count - 1), 'WITHSCORES')
  empty_pools[pool.key] = first == 0 and not page[1] and page or nil
  return page
end

function fleet.count(pool, floor)
  return redis.call('ZCOUNT', key_of(pool), score_text(floor), score_text(floor))
end

function fleet.turn(pool)
  return tonumber(redis.call('HGET', key('turns'), key_of(pool))) or 0
end

function fleet.take_turn(pool, turn)
  redis.call('HSET', key('turns'), key_of(pool), whole(turn))
end
