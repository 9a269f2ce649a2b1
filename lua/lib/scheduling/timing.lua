-- What the `latency` policy predicts. Times are microseconds. docs/latency.md explains the rules.
-- `request.timing` is the Timing of proxy/core/placement.py, and is nil under other policies.

-- What a prefill that is saved is worth, in time spent behind other prefills. On a mixed backend
-- the streams pay for a crowd of prefills too.
local function affinity_weight(backend)
  return backend.role == 'prefill' and 8 or 2
end

local function leg_of(backend)
  return backend.role == 'prefill' and 'prefill' or 'decode'
end

-- Whether this backend is chosen by predicted time, and not by load. Weights are shares that an
-- operator has asked for, so they go before speed.
local function is_timed(request, backend)
  local timing = request.timing
  return timing and timing.lead and not request.heaviest[leg_of(backend)]
    and (backend.role == 'prefill' or (backend.role == 'mixed' and timing.is_mixed))
end

-- On an engine of the usual speed. Attention makes a prompt's later tokens dearer.
local function usual_work(timing, cached_share)
  return timing.linear * (1 - cached_share) + timing.square * (1 - cached_share * cached_share)
end

local function cached_share_on(request, backend)
  local prefix = request.prefix
  return prefix and (prefix.shares[backend.name] or prefix.common_share) or 0
end

local function likely_share_on(request, backend)
  local prefix = request.prefix
  return prefix and math.max(prefix.likely_shares[backend.name] or 0, prefix.common_share) * backend.hit_rate or 0
end

-- The time for which this request's prefill would keep the backend busy.
local function work_on(request, backend)
  return usual_work(request.timing, likely_share_on(request, backend)) * backend.slowness
end

-- The same where most of it is cached.
local function least_work(request)
  local prefix = request.prefix
  return usual_work(request.timing, prefix and (prefix.likely_shares[prefix.holders[1]] or prefix.common_share) or 0)
end

local function time_saved_on(request, backend)
  local prefix = request.prefix
  if not (prefix and prefix.shares[backend.name]) then
    return 0
  end
  local elsewhere = usual_work(request.timing, prefix.common_share * backend.hit_rate)
  return (elsewhere * backend.slowness - work_on(request, backend)) * (1 - prefix.spill_pressure)
end

-- The work of its unfinished prefills. A mixed backend does not show when an unstreamed one ends.
local function backlog_of(backend, now)
  if backend.role == 'mixed' then
    return math.max(0, math.min(backend.backlog, backend.busy_until - now))
  end
  return backend.backlog
end

-- The longest prefill that a mixed backend has had lately.
local function longest_of(backend, request)
  return backend.longest * math.exp(math.min(0, backend.longest_at - request.now) / request.timing.scale / 15)
end

-- How much longer the request may wait and still be in time. Nil if it has no target.
local function slack_of(request)
  local deadline = request.timing.deadline
  return deadline and request.arrived + deadline - least_work(request) - request.now
end
