-- The files of this folder are the rules of scheduling. routes.lua chooses a request's route, pick.lua
-- a backend for each of its legs, cost.lua says what that costs, and room.lua whether it can go now.
local util = require('util')

local NONE = util.NONE
local IS_SET = { excluded = true, failed = true, avoided = true, avoided_ranks = true }
local DEFAULTS = {
  __index = {
    tokens = 0, priority = 0, pinned = NONE, wanted = NONE, wanted_ranks = NONE, heaviest = NONE, drawn = NONE,
    unpaired = NONE, excluded = NONE, failed = NONE, avoided = NONE, avoided_ranks = NONE, reserved = NONE,
    prefixes = NONE, whole_on = NONE,
  },
}

local requests = {}

-- A request is the SchedulingRequest of proxy/core/placement.py, and also has these fields. Naming them sizes the table.
function requests.read(json, config, now)
  local request = setmetatable({
    arrived = nil, waited = nil, -- in microseconds
    prefixes = nil, -- by role, who holds the start of its prompt; see affinity/prefixes.lua
    outlooks = {}, -- by a backend's name; see cost.lua
    is_long = nil, -- its prefill would pause any decoder for too long
    order = nil, is_new = nil, reserved = nil, keeps_decoder = nil, is_narrow = nil, -- see queue/attempt.lua
  }, DEFAULTS)
  for name, value in pairs(json) do
    request[name] = IS_SET[name] and util.set_of(value) or value
  end
  request.arrived = tonumber(json.arrived) or now
  request.waited = math.max(0, now - request.arrived)
  if config.policy ~= 'latency' then
    request.timing, request.waits_for_room, request.whole_on = nil, nil, nil
    request.prefix_hashes = config.policy == 'cache-aware' and json.prefix_hashes or nil
  end
  return request
end

function requests.pool_for(request, role, group)
  local is_adapter = request.is_adapter and not request.pool_model
  return { role = role, model = request.pool_model or request.model, group = group, is_adapter = is_adapter }
end

-- Requests with the same needs could use the same backends.
function requests.needs(request)
  return table.concat({
    request.plan, request.alone and 'alone' or '', request.waits_for_room and 'room' or '', #request.whole_on,
    request.is_long and 'long' or '',
    request.pinned.prefill or '', request.pinned.decode or '', request.wanted.prefill or '', request.wanted.decode or '',
    table.concat(request.avoided, ','), table.concat(request.failed, ','), table.concat(request.excluded, ','),
    request.rank or '', request.wanted_ranks.prefill or '', request.wanted_ranks.decode or '',
    table.concat(request.avoided_ranks, ','), request.pool_model or request.model or '',
  }, '|')
end

return requests
