-- What all replicas must agree on. `rules` is the Rules of proxy/scheduler/placement.py, and
-- `gate` says whether the fleet is awake; see gate.lua.
--include call

local stored_rules, gate, gate_mode, is_uncertain =
  unpack(redis.call('HMGET', key('meta'), 'rules', 'gate', 'gate_mode', 'uncertain'))
local rules = cjson.decode(stored_rules or '{}')

local function cap_of(role)
  if role == 'prefill' then
    return rules.max_prefill_inflight
  end
  return rules.max_inflight
end
