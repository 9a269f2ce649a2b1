-- What all replicas must agree on. `rules` is the Rules of proxy/scheduler/placement.py, and
-- `gate` says whether the fleet is awake; see gate.lua.
--include lib/call

local stored_rules, gate, gate_mode, is_uncertain, is_unsettled = unpack(
  redis.call('HMGET', key('meta'), 'rules', 'gate', 'gate_mode', 'uncertain', 'unsettled'))
local rules = cjson.decode(stored_rules or '{}')

-- Notes that there may be room which the queue has not been offered, so that nobody jumps it.
local function unsettle()
  if not is_unsettled then
    is_unsettled = redis.call('HSET', key('meta'), 'unsettled', '1')
  end
end

local function cap_of(role)
  if role == 'prefill' then
    return rules.max_prefill_inflight
  end
  return rules.max_inflight
end
