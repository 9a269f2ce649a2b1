-- Order: which of the waiting requests goes first.

local RESUMED = -1e18 -- before any priority that a client can give

-- The lowest goes first, and of equals the one that arrived first.
local function order(request, config)
  return request.is_resumed and RESUMED or request.priority
end

-- Requests that could use the same backends share a lane, in which none overtakes another.
local function lane_of(request)
  return table.concat({
    request.plan, request.may_skip_prefill and 'alone' or '', request.is_resumed and 'resumed' or '',
    request.pinned.prefill or '', request.pinned.decode or '',
    request.wanted.prefill or '', request.wanted.decode or '',
    table.concat(request.avoided, ','), table.concat(request.failed, ','),
    table.concat(request.excluded, ','), request.model or '',
  }, '|')
end
