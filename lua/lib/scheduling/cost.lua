-- What it costs to put a leg on a backend, and whether that has room. docs/latency.md has an example.
--
-- Under the `latency` policy a cost is the milliseconds that are lost, against an idle backend of the
-- usual speed with nothing cached. `request.timing` is the Timing of proxy/core/placement.py, whose
-- times are microseconds. Under the other policies a cost is a load.
local pools, tuning = require('fleet/pools'), require('tuning')

local cost = {}

function cost.leg_of(backend)
  return backend.role == 'prefill' and 'prefill' or 'decode'
end

-- Weights are shares that an operator has asked for, so they go before speed.
function cost.is_time(request, leg)
  return request.timing and not request.heaviest[leg]
end

-- What each unit of a pool's score costs.
function cost.unit(request, leg)
  return leg == 'decode' and cost.is_time(request, leg) and request.timing.crowding or 1
end

-- On an engine of the usual speed. Attention makes a prompt's later tokens dearer.
local function usual_work(timing, cached_share)
  return timing.linear * (1 - cached_share) + timing.square * (1 - cached_share * cached_share)
end

-- The time for which this request's prefill would keep the backend busy.
function cost.work(request, backend)
  local prefix = request.prefix
  local share = prefix and math.max(prefix.likely_shares[backend.name] or 0, prefix.common_share) or 0
  return usual_work(request.timing, share * backend.hit_rate) * backend.slowness
end

-- The same where most of it is cached.
function cost.least_work(request)
  local prefix = request.prefix
  local holder = prefix and prefix.holders[1]
  return usual_work(request.timing, holder and prefix.likely_shares[holder.name] or prefix and prefix.common_share or 0)
end

-- What the backend's cache is worth to this request, beyond what every backend has.
function cost.cache_worth(request, backend, config)
  local prefix, leg = request.prefix, cost.leg_of(backend)
  if not (prefix and prefix.shares[backend.name]) then
    return 0
  end
  local affinity = leg == 'prefill' and tuning.PREFILLER_AFFINITY or tuning.MIXED_AFFINITY
  if cost.is_time(request, leg) then
    local uncached = usual_work(request.timing, prefix.common_share * backend.hit_rate) * backend.slowness
    return affinity * (uncached - cost.work(request, backend)) / 1000
  end
  local saved = request.tokens * (prefix.shares[backend.name] - prefix.common_share)
  return affinity * saved * (leg == 'prefill' and config.token_cost or 1) / (request.heaviest[leg] or backend.weight)
end

local function lost_time(request, backend, config)
  local timing, burden = request.timing, pools.burden(backend, config)
  local work = backend.role == 'decode' and 0 or cost.work(request, backend) / 1000
  local slow_prefill = work * (1 - 1 / backend.slowness)
  if backend.role == 'prefill' then
    return burden + slow_prefill
  end
  -- On a mixed backend, prefills and answers slow each other. An engine that is slow is so at both.
  local slowness = math.min(backend.decode_slowness, backend.role == 'mixed' and backend.slowness or math.huge)
  local crowding, slow_answer = burden * timing.crowding * slowness, timing.answer / 1000 * (slowness - 1)
  local paused_streams = work * backend.requests * tuning.PAUSE_WEIGHT
  return backend.backlog / 1000 + slow_prefill + paused_streams + crowding + slow_answer
end

-- With few requests a light backend is idle most of the time, and would win far more than its
-- share. So the request's own load counts against it, unless the request has drawn it.
local function weighted_load(request, backend, config, leg)
  local load, heaviest = pools.burden(backend, config) / backend.weight, request.heaviest[leg]
  if not heaviest or heaviest <= backend.weight or request.drawn[leg] == backend.address then
    return load
  end
  local counts_requests = config.policy == 'round-robin' or config.policy == 'least-requests'
  return load + (counts_requests and 1 or request[leg .. '_load']) * (1 / backend.weight - 1 / heaviest)
end

function cost.of(request, backend, config)
  local leg = cost.leg_of(backend)
  local lost = cost.is_time(request, leg) and lost_time(request, backend, config)
    or weighted_load(request, backend, config, leg)
  return lost - cost.cache_worth(request, backend, config) * (1 - (request.prefix and request.prefix.spill_pressure or 0))
end

-- The load that must leave a backend before this request fits into its KV memory. A request counts as half
-- of that at most, since room is kept for it; and as nothing if it is so long that it will be refused.
function cost.missing_memory(request, backend)
  local limit, is_too_long = backend.kv_limit, backend.context > 0 and request.tokens > backend.context
  if backend.role == 'prefill' or limit == 0 or backend.requests == 0 or is_too_long then
    return 0
  end
  return backend.load + math.min(request.decode_load, limit / 2) - limit
end

-- Nothing can reorder what waits inside an engine, so it gets one long prompt, or enough short ones to
-- keep it busy. A long one would hold up short ones even if it came after them, by sharing their step.
-- But no decoder is kept from others for a backlog's sake.
function cost.is_busy(request, backend)
  local lead = backend.requests > 0 and backend.backlog > 0 and request.timing.lead
  return lead and not (request.keeps_decoder and backend.role == 'prefill')
    and backend.backlog + cost.work(request, backend) > lead
end

return cost
