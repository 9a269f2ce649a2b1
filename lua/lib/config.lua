-- What all replicas must agree on. `config` is the FleetConfig of proxy/config/fleet.py: the flags'
-- `rules`, with what is `applied` over them. `gate` says whether the fleet is awake; see
-- fleet/gate.lua. `is_ordered` says which keys the queue is in; see queue/ordering.lua.
-- For `adapters_lag` and `has_stale_pools`, see fleet/pool.lua.
--include lib/call

local stored_config, applied_config, gate, gate_mode, is_uncertain, is_unsettled, is_ordered, adapters_lag,
  has_stale_pools = unpack(redis.call('HMGET', key('meta'),
  'rules', 'applied', 'gate', 'gate_mode', 'uncertain', 'unsettled', 'ordered', 'adapters_lag', 'stale_pools'))

local function read_config()
  local merged = cjson.decode(stored_config or '{}')
  if applied_config then
    for name, value in pairs(cjson.decode(applied_config)) do
      merged[name] = value
    end
  end
  return merged
end

local config = read_config()

-- Notes that there may be room which the queue has not been offered, so that nobody jumps it.
local function unsettle()
  if not is_unsettled then
    is_unsettled = redis.call('HSET', key('meta'), 'unsettled', '1')
  end
end

local may_have_queue -- read at most once in a script

local function has_queue()
  if may_have_queue == nil then
    may_have_queue = redis.call('EXISTS', key('queue')) == 1
  end
  return may_have_queue
end
