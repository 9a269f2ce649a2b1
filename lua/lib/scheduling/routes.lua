-- Chooses a request's route: split over a prefiller and a decoder, or whole on one backend of any role.
--
-- A route is the pick of the backend that answers, whose `partner` is that of its prefiller; see
-- pick.lua. With a `reason` it is whole by choice; see whole.lua.
-- It is nil if nothing could serve the request, however long it waited.
local cost, pick = require('scheduling/cost'), require('scheduling/pick')
local pools, util = require('fleet/pools'), require('util')

local OUTWEIGHS_ANY_LOAD = 1e12

local pool_for = require('scheduling/request').pool_for

local routes = {}

local function pick_prefiller(tx, request, group, avoided)
  return pick.best(tx, request, { leg = 'prefill', pools = { pool_for(request, 'prefill', group) }, avoided = avoided })
end

-- Returns find(avoided). A backend that the request avoids is taken only if no other is left.
local function as_a_last_resort(request, find)
  return find(request.avoided) or (#request.avoided > #request.excluded and find(request.excluded)) or nil
end

local function pick_decoder(tx, request, search)
  return as_a_last_resort(request, function(avoided)
    search.leg, search.avoided = 'decode', avoided
    return pick.best(tx, request, search)
  end)
end

-- The best prefiller for a decoder: of its group, and one that it can pull from if that has room.
local function pick_partner(tx, request, decoder, avoided, partners, group)
  partners[group or false] = partners[group or false] or { pick_prefiller(tx, request, group, avoided) }
  local partner, unpaired = partners[group or false][1], request.unpaired[decoder.address]
  if partner and unpaired and not partner.is_tied then
    local both = { unpack(avoided) }
    for _, address in ipairs(unpaired) do
      both[#both + 1] = address
    end
    local other = pick_prefiller(tx, request, group, util.set_of(both))
    return other and not other.lack and other or partner
  end
  return partner
end

-- Decoders, each with its prefiller, compete with mixed backends.
local function split(tx, request, avoided, by_group)
  local prefill, mixed = pick_prefiller(tx, request, nil, avoided), not request.pinned.prefill and pool_for(request, 'mixed')
  if not prefill then
    return mixed and pick_decoder(tx, request, { pools = { mixed } }) or nil
  end
  local is_time = cost.is_time(request, 'prefill') and cost.is_time(request, 'decode')
  local search = { pools = { pool_for(request, 'decode'), mixed or nil }, prefill = prefill }
  local handoff = is_time and (request.timing.handoff or 0) / 1000
  search.least_price = is_time and prefill.cost and prefill.cost + handoff or 0
  -- The loads of two roles do not add up. So without times, a prefiller counts only if the request has a history there.
  local home = by_group and prefill.backend
    and (prefill.is_tied or cost.cache_worth(request, prefill.backend, 'prefill', tx.config) > 0) and prefill.backend.group
  search.also = home and pools.range(tx, pool_for(request, 'decode', home), 0, 1)[1]

  local partners = { [false] = { prefill } }
  function search.partner_of(decoder)
    local partner = pick_partner(tx, request, decoder, avoided, partners, by_group and decoder.group or nil)
    return partner, partner and (is_time and partner.cost and partner.cost + handoff
      or (home and home ~= decoder.group and OUTWEIGHS_ANY_LOAD) or 0)
  end
  return pick_decoder(tx, request, search)
end

function routes.choose(tx, request)
  if request.plan ~= 'split' then
    local decoders, mixed = pool_for(request, 'decode', request.group), pool_for(request, 'mixed')
    local by_plan = { whole = { decoders, mixed }, mixed = { mixed }, decode = { decoders } }
    return pick_decoder(tx, request, { pools = by_plan[request.plan], is_whole = request.plan ~= 'decode' })
  end
  -- A mixed backend comes before an avoided prefiller, and that before a decoder on its own.
  local route = as_a_last_resort(request, function(avoided)
    local by_group = tx.config.pair_by_group
    return split(tx, request, avoided, by_group) or (by_group and next(request.pinned) and split(tx, request, avoided))
  end)
  if route then
    return request.whole_on[1] and require('scheduling/whole').instead_of(tx, request, route) or route
  end
  local may_go_alone = request.alone and not request.pinned.prefill
  return may_go_alone and pick_decoder(tx, request, { pools = { pool_for(request, 'decode', request.group) }, is_whole = true }) or nil
end

return routes
