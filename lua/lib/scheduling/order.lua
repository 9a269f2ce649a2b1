-- Order: which of the waiting requests goes first.
--include lib/scheduling/timing
--export RESUMED, order, due_of, has_become_late, lane_of

local RESUMED = -1e18 -- before any priority that a client can give

-- A request gives way to later ones for this many times the work that it is.
local SIZE_WEIGHT = 6
-- One that is late anyway also gives way for this many times its target.
local LATE_TARGETS = 10
local END_OF_TIME = 2 ^ 52

-- The lowest goes first, and of equals the one with the lowest `due_of`.
local function order(request, config)
  return request.is_resumed and RESUMED or request.priority
end

-- As text that sorts. Without a timing it is the time of arrival. A request never gives way for
-- as long as `max_delay`, so none starves.
local function due_of(request)
  local timing = request.timing
  if not timing then
    return string.format('1%016d', request.arrived)
  end
  local work = least_work(request)
  local delay = SIZE_WEIGHT * (work + timing.linear) + (request.is_late and LATE_TARGETS * timing.scale or 0)
  delay = delay + math.max(0, (timing.deadline or timing.scale) - work)
  delay = delay * timing.max_delay / (delay + timing.max_delay)
  if timing.is_newest_first then
    return string.format('0%016d', END_OF_TIME - request.arrived + delay)
  end
  return string.format('1%016d', request.arrived + delay)
end

local function has_become_late(request)
  local timing = request.timing
  return timing and not (request.is_late or timing.is_newest_first) and (slack_of(request) or 0) < 0
end

-- A tenant's requests that could use the same backends share a lane, in which none overtakes another.
local function lane_of(request)
  local tenant = request.tenant
  return (tenant and tenant.name .. ' ' .. tenant.priority .. ' ' .. tenant.scope .. '>' or '') .. table.concat({
    request.plan, request.may_skip_prefill and 'alone' or '', request.is_resumed and 'resumed' or '',
    request.pinned.prefill or '', request.pinned.decode or '',
    request.wanted.prefill or '', request.wanted.decode or '',
    table.concat(request.avoided, ','), table.concat(request.failed, ','),
    table.concat(request.excluded, ','), request.model or '',
  }, '|') .. (request.may_hold and '|held' or '')
end
