-- Turns an offer that has room into a lease.
--include lib/queue/lease
--include lib/offer
--include lib/affinity/sessions

local function read_demand(demand)
  demand.pinned, demand.avoided = demand.pinned or {}, demand.avoided or {}
  demand.excluded, demand.failed = demand.excluded or {}, demand.failed or {}
  demand.heaviest, demand.unpaired = demand.heaviest or {}, demand.unpaired or {}
  demand.tokens = demand.tokens or 0 -- older replicas leave out a zero
  recall(demand)
  return demand
end

local function is_let_in(demand)
  local lets_finish = gate == 'falling_asleep' and gate_mode == 'wait' and demand.is_resumed
  return not gate or gate == 'awake' or lets_finish
end

local function offer_for(demand)
  write_commits()
  return is_let_in(demand) and best_offer(demand)
end

-- While Redis may lack some leases, nobody knows whether a capped backend has room.
local function can_take(offer)
  local is_capped = rules.max_inflight or (offer.prefilling and rules.max_prefill_inflight)
  return is_free(offer) and not (is_capped and is_uncertain)
end

-- Charges `load`, and the prefill of what the backend has not cached.
local function charge_from(field, leg, demand, load)
  local holder, strain = field.only, 0
  if not holder then
    holder, strain = best_holder(field, demand.hits, demand)
  end
  local backend = standing_of(holder or least_loaded(field, demand.heaviest[leg]))
  local charge = {
    backend = backend.address, url = backend.url, role = backend.role,
    incarnation = backend.incarnation, load = load + demand.prefill_load,
  }
  if demand.marks and backend.role ~= 'decode' then
    charge.cached = remember(backend.address, demand.hits, demand, strain)
    local saved = math.floor(charge.cached * demand.tokens * rules.token_cost)
    charge.load = math.max(load + 1, charge.load - saved)
  end
  return charge
end

-- Leaves out the prefillers that a decoder cannot pull from, if others have room.
local function partners_of(decoder, field, demand)
  if field.only or not demand.unpaired[decoder] then
    return field
  end
  local shunned = { unpack(demand.unpaired[decoder]) }
  for address in pairs(field.shunned) do
    shunned[#shunned + 1] = address
  end
  local partners = field_of(field.pools, shunned)
  return partners and partners.score < FULL and partners or field
end

-- Returns the lease as JSON.
local function grant(owner, id, demand, offer)
  demand.hits = demand.hits or look_up(demand)
  local lease = { decode = charge_from(offer.answering, 'decode', demand, demand.decode_load) }
  if offer.prefilling and lease.decode.role == 'decode' then
    lease.decode.load = demand.decode_load
    local partners = partners_of(lease.decode.backend, offer.prefilling, demand)
    lease.prefill = charge_from(partners, 'prefill', demand, 0)
  end
  local granted = cjson.encode(lease)
  bind(demand, lease)
  redis.call('HSET', key('leases', owner), id, granted)
  commit(tally({}, lease, 1))
  return granted
end
