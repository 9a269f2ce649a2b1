-- Which backends may take a demand. An offer is {answering, prefilling}: the field of the decode
-- leg and, if a decoder would get a prefiller, that of the prefill leg.
--include lib/choose
--include lib/affinity/prefixes

-- A field of one, if the demand is pinned to a backend or can stay with the one that it wants.
local function field_for(demand, leg, pools, shunned)
  local pinned = demand.pinned[leg]
  local only = pinned or demand.wanted[leg]
  local is_shunned = only and set_of(pinned and demand.excluded or demand.failed)[only]
  local score = only and not is_shunned and score_in(pools, only)
  if score then
    return { pools = pools, only = only, score = score }
  end
  return not pinned and field_of(pools, shunned) or nil
end

local function answering_field(demand, pools)
  return field_for(demand, 'decode', pools, demand.avoided)
    or field_for(demand, 'decode', pools, demand.excluded)
end

local function offer_of(answering, prefilling)
  return answering and { answering = answering, prefilling = prefilling }
end

local function is_free(offer)
  return offer.answering.score < FULL and not (offer.prefilling and offer.prefilling.score >= FULL)
end

-- The offer of a prefiller and a decoder, or of a mixed backend where only that has room.
local function split_offer(demand, group, shunned)
  local prefillers = pool_key('prefill', demand.model, group)
  local prefilling = field_for(demand, 'prefill', { prefillers }, shunned)
  if not prefilling then
    return nil
  end
  local mixed = not demand.pinned.prefill and pool_key('mixed', demand.model) or nil
  local answering = answering_field(demand, { pool_key('decode', demand.model, group), mixed })
  if answering and mixed and prefilling.score >= FULL then
    local alone = answering_field(demand, { mixed })
    if alone and alone.score < FULL and alone.only == answering.only then
      return offer_of(alone)
    end
  end
  return offer_of(answering, prefilling)
end

-- Narrows an offer to one group: that of a backend which the demand is tied to, else that of its
-- cached prefix, else that of the least loaded decoder with a prefiller to spare.
local function paired_offer(demand, shunned, offer)
  local tried, full = {}, nil
  local function in_group_of(address)
    local group = address and standing_of(address).group
    if group and tried[group] == nil then
      tried[group] = split_offer(demand, group, shunned) or false
      full = full or tried[group]
    end
    return tried[group]
  end
  local function if_free(narrowed)
    return narrowed and is_free(narrowed) and narrowed
  end

  local pinned = demand.pinned.prefill or demand.pinned.decode
  if pinned then
    return in_group_of(pinned) or offer
  end
  demand.hits = demand.hits or look_up(demand)
  local answering, prefilling = offer.answering, offer.prefilling
  local narrowed = in_group_of(answering.only or prefilling.only)
  if not narrowed and not prefilling.only then
    narrowed = if_free(in_group_of(best_holder(prefilling, demand.hits, demand)))
  end
  if not narrowed and not answering.only then
    narrowed = if_free(in_group_of(least_loaded(answering, demand.heaviest.decode)))
  end
  for _, address in ipairs(narrowed and {} or redis.call('ZRANGE', answering.pools[1], 0, -1)) do
    narrowed = narrowed or if_free(in_group_of(address))
  end
  if not narrowed and full then
    full.is_one_of_many = true
  end
  return narrowed or full
end

-- Returns nil if nothing could serve the demand, however long it waited.
local function best_offer(demand)
  local decoders = pool_key('decode', demand.model, demand.group)
  local mixed = pool_key('mixed', demand.model)
  if demand.plan == 'mixed' then
    return offer_of(answering_field(demand, { mixed }))
  elseif demand.plan ~= 'split' then
    return offer_of(answering_field(demand, { decoders, demand.plan == 'whole' and mixed or nil }))
  end
  for _, shunned in ipairs({ demand.avoided, demand.excluded }) do
    local offer = split_offer(demand, nil, shunned)
    if offer and offer.prefilling and rules.pair_by_group and is_free(offer) then
      offer = paired_offer(demand, shunned, offer)
    end
    if offer or demand.pinned.prefill then
      return offer
    end
    offer = offer_of(field_for(demand, 'decode', { mixed }, shunned))
    if offer then
      return offer
    end
  end
  return demand.alone and offer_of(answering_field(demand, { decoders }))
end
