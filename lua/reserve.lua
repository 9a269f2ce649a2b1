-- Chooses a request's backends and charges them in one step, so that any number of replicas
-- place requests as one would. Repeating the call returns the same lease.
--
-- Input:  id        the lease's id
--         plan      'split': a prefiller and a decoder, or one mixed backend
--                   'whole': one decoder or mixed backend, which prefills by itself
--                   'decode': one decoder, for a prefill that is done
--         model     optional: choose among the backends that serve it
--         prefill_load, decode_load
--         excluded  addresses that must not be chosen
--         avoided   those, and addresses to choose only when no other is left
--         alone     whether a decoder may serve a 'split' request when no prefiller is left
-- Result: the lease as JSON, or nil when nothing can serve the request
--include fence
--include lease
--include choose

local id, plan, model = input.id, input.plan, input.model
local prefill_load, decode_load = input.prefill_load, input.decode_load
local excluded, avoided, alone = input.excluded, input.avoided, input.alone

local prefillers = pool_key('prefill', model)
local decoders = pool_key('decode', model)
local mixed = pool_key('mixed', model)

-- The pools that may answer, and whether a decoder among them would get a prefiller.
local function eligible_pools()
  if plan ~= 'split' then
    return plan == 'whole' and { decoders, mixed } or { decoders }, false
  end
  for _, shunned in ipairs({ avoided, excluded }) do
    if lowest_score(prefillers, shunned) then
      return { decoders, mixed }, true
    elseif lowest_score(mixed, shunned) then
      return { mixed }, false
    end
  end
  return alone and { decoders } or {}, false
end

local function charge_from(pools, leg, load)
  local address = least_loaded(pools, avoided, leg) or least_loaded(pools, excluded, leg)
  if address then
    local url, role, incarnation =
      unpack(redis.call('HMGET', key('backend', address), 'url', 'role', 'incarnation'))
    return { backend = address, url = url, role = role, incarnation = incarnation, load = load }
  end
end

local granted = redis.call('HGET', key('leases', replica), id)
if granted then
  return granted
end

local pools, has_prefiller = eligible_pools()
local lease = { decode = charge_from(pools, 'decode', decode_load) }
if not lease.decode then
  return nil
elseif has_prefiller and lease.decode.role == 'decode' then
  lease.prefill = charge_from({ prefillers }, 'prefill', prefill_load)
else
  lease.decode.load = decode_load + prefill_load
end

granted = cjson.encode(lease)
redis.call('HSET', key('leases', replica), id, granted)
commit(tally({}, lease, 1))
return granted
