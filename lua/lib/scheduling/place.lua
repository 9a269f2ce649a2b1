-- Where a request goes: which pools each of its legs is picked from, and in what order.
--
-- A placement is nil if nothing could serve the request, however long it waited, and otherwise:
--   decode     the pick of the backend that answers
--   prefill    the pick of its prefiller, if it needs one
--   is_one_of_many  set if it has no room, and room in other pools would do as well
--include lib/scheduling/pick
--export has_room, place

local function has_room(placement)
  return placement.decode.backend and (not placement.prefill or placement.prefill.backend)
end

local function pool_for(request, role, group)
  return { role = role, model = request.model, group = group, is_adapter = request.is_adapter }
end

local function pick_prefiller(fleet, request, config, group, avoided)
  local pools = { pool_for(request, 'prefill', group) }
  return pick(fleet, request, config, { leg = 'prefill', pools = pools, avoided = avoided })
end

-- An avoided backend answers if no other is left.
local function pick_decoder(fleet, request, config, pools, accepts)
  local search = { leg = 'decode', pools = pools, avoided = request.avoided, accepts = accepts }
  local preferred = pick(fleet, request, config, search)
  search.avoided = request.excluded
  return preferred or (#request.avoided > #request.excluded and pick(fleet, request, config, search)) or nil
end

local function alone(decode)
  return decode and { decode = decode }
end

local function pair(prefill, decode)
  local is_mixed = decode and decode.backend and decode.backend.role == 'mixed'
  return decode and { decode = decode, prefill = not is_mixed and prefill or nil }
end

-- Narrows a placement that has room to one group: that of a backend which the request is tied to,
-- else that of the prefiller with its prefix, else that of the best decoder with a partner.
local function place_in_group(fleet, request, config, avoided, ungrouped)
  local prefill, decode = ungrouped.prefill, ungrouped.decode
  local holds_prefix = cache_worth(request, prefill.backend, config) > 0
  if request.pinned.prefill or (not decode.tied_to and (prefill.tied_to or holds_prefix)) then
    local pools = { pool_for(request, 'decode', prefill.backend.group), decode.pools[2] }
    local placement = pair(prefill, pick_decoder(fleet, request, config, pools))
    if request.pinned.prefill or (placement and (prefill.tied_to or has_room(placement))) then
      return placement or ungrouped
    end
  end

  local partners = {}
  local function partner_of(decoder)
    if partners[decoder.group] == nil then
      partners[decoder.group] = pick_prefiller(fleet, request, config, decoder.group, avoided) or false
    end
    return partners[decoder.group]
  end
  local function best_whose_partner(is_enough)
    local found = pick_decoder(fleet, request, config, decode.pools, function(backend)
      return backend.role == 'mixed' or (partner_of(backend) and is_enough(partner_of(backend)))
    end)
    return pair(found and found.backend and partner_of(found.backend) or prefill, found)
  end

  local any = best_whose_partner(function() return true end)
  if not any or any.decode.tied_to or has_room(any) then
    return any or (request.pinned.decode and ungrouped)
  end
  local free = best_whose_partner(function(partner) return partner.backend end)
  any.is_one_of_many = true
  return free and has_room(free) and free or any
end

-- Replaces a prefiller that the decoder cannot pull from, if another has room.
local function avoid_bad_pair(fleet, request, config, avoided, placement)
  local prefill = placement.prefill
  local unpaired = prefill and has_room(placement) and request.unpaired[placement.decode.backend.address]
  if unpaired and not prefill.tied_to then
    local both = { unpack(avoided) }
    for _, address in ipairs(unpaired) do
      both[#both + 1] = address
    end
    local group = config.pair_by_group and placement.decode.backend.group or nil
    local other = pick_prefiller(fleet, request, config, group, as_set(both))
    placement.prefill = other and other.backend and other or prefill
  end
  return placement
end

-- Decoders and mixed backends compete, and a decoder that wins gets a prefiller.
local function place_split(fleet, request, config, avoided)
  local prefill = pick_prefiller(fleet, request, config, nil, avoided)
  local mixed = not request.pinned.prefill and pool_for(request, 'mixed') or nil
  local pools = { pool_for(request, 'decode'), mixed }
  local placement = prefill and pair(prefill, pick_decoder(fleet, request, config, pools))
  if not placement or not placement.prefill then
    return placement
  elseif not prefill.backend and mixed and not placement.decode.tied_to then
    local without = alone(pick_decoder(fleet, request, config, { mixed }))
    return without and has_room(without) and without or placement
  elseif config.pair_by_group and has_room(placement) then
    placement = place_in_group(fleet, request, config, avoided, placement)
  end
  return placement and avoid_bad_pair(fleet, request, config, avoided, placement)
end

local function place(fleet, request, config)
  local decoders, mixed = pool_for(request, 'decode', request.group), pool_for(request, 'mixed')
  if request.plan ~= 'split' then
    local pools = { whole = { decoders, mixed }, mixed = { mixed }, decode = { decoders } }
    return alone(pick_decoder(fleet, request, config, pools[request.plan]))
  end
  -- A mixed backend comes before an avoided prefiller, and that before a decoder on its own.
  for _, avoided in ipairs({ request.avoided, request.excluded }) do
    local placement = place_split(fleet, request, config, avoided)
    if not placement and not request.pinned.prefill then
      placement = alone(pick(fleet, request, config, { leg = 'decode', pools = { mixed }, avoided = avoided }))
    end
    if placement or request.pinned.prefill then
      return placement
    end
  end
  return request.may_skip_prefill and alone(pick_decoder(fleet, request, config, { decoders })) or nil
end
