-- Picks the backend for one leg: the one that the request is tied to by a pin or a session, or else
-- the cheapest. It need not have room. One that is only busy is worth waiting for while it is the cheapest.
--
-- A search is {leg, pools, avoided: a set of addresses}. If its decoders need a prefiller, it also has:
--   prefill              the pick among all prefillers
--   partner_of(decoder)  the pick of that decoder's prefiller, and what it adds to the cost
--   also                 optionally, a decoder to look at
--
-- A pick is nil if no backend could take the leg, and otherwise:
--   backend, partner  the winner or its rank, and its prefiller's pick; no backend if all are full
--   lack              why it has no room: see OBSTACLES
--   obstacle, cost    of the whole route, by which picks compare in this order
--   is_tied, turn     whether there was no choice; the turn that it takes, if it won a tie
--   has_rival         whether any candidate has room
--   lowest            the lowest score that the request could have had
local cost, shortlist = require('scheduling/cost'), require('scheduling/shortlist')
local pools, stats = require('fleet/pools'), require('fleet/stats')
local budget, tuning, util = require('budget'), require('tuning'), require('util')

-- Those of a route's legs add up. Only a lack of memory makes that odd, and its price is in tokens.
local OBSTACLES = { time = 0, memory = 1, reservation = 2, slot = 2 }
local PRECISION = 1 -- in milliseconds; no prediction is finer

local pick = {}

local function is_reserved(tx, request, backend)
  local waiters = request.order and require('queue/waiters')
  return waiters and (waiters.is_awaited_before(tx, backend.name, request.order)
    or (backend.rank and waiters.is_awaited_before(tx, backend.address, request.order)))
end

-- One that an earlier waiter has reserved is merely busy, if the request has a reason to be next there.
local function lack_on(tx, request, backend, has_reason)
  if pools.is_full(backend, tx.config) then
    return 'slot'
  elseif not request.waits_for_room then
    return pools.cap_of(backend, tx.config) and is_reserved(tx, request, backend) and 'reservation' or nil
  end
  local lacks_memory = cost.missing_memory(request, backend) > 0
  if is_reserved(tx, request, backend) then
    return has_reason and not lacks_memory and 'time' or 'reservation'
  end
  return (lacks_memory and 'memory') or (cost.is_busy(request, backend) and 'time') or nil
end

-- Enters a backend or a rank in `best`, if it beats that.
local function weigh(tx, request, search, best, backend, turn)
  local partner, price = nil, 0
  if search.prefill and backend.role == 'decode' then
    partner, price = search.partner_of(backend)
  end
  price = price and price + cost.of(request, backend, tx.config)
  if not price or (best.has_rival and best.obstacle == 0 and price >= best.cost) then
    return
  end
  local lack = lack_on(tx, request, backend, best.is_tied or (request.prefix and request.prefix.shares[backend.name]))
  local obstacle = (OBSTACLES[lack] or 0) + (partner and partner.obstacle or 0)
  if lack == 'memory' then -- where it will fit soonest, and then it stays there
    price = request.reserved[backend.name] and 0 or cost.missing_memory(request, backend)
  elseif lack == 'time' then -- so that it never waits for much longer than it could gain
    price = price + request.waited / 1000
  end
  best.has_rival = best.has_rival or (not lack and obstacle <= (partner and search.prefill.obstacle or 0))
  if obstacle < (best.obstacle or math.huge) or (obstacle == best.obstacle and price < (best.cost or math.huge)) then
    best.backend, best.partner, best.turn = backend, partner, turn
    best.lack, best.obstacle, best.cost = lack, obstacle, price
  end
end

local function is_eligible(request, search, backend)
  for _, pool in ipairs(backend.state == 'serving' and search.pools or util.NONE) do
    if backend.role == pool.role and (not pool.group or backend.group == pool.group) then
      return not request.model or backend.models[request.model]
    end
  end
end

local function consider(tx, request, search, best, address, turn, wanted_rank)
  local backend = stats.of(tx, address)
  tx:spend(budget.CANDIDATE)
  if not is_eligible(request, search, backend) then
    return
  end
  best.lowest = math.min(best.lowest or pools.FULL, pools.score(backend, tx.config))
  for _, each in ipairs(backend.ranks and require('fleet/ranks').open_to(request, backend, wanted_rank) or { backend }) do
    weigh(tx, request, search, best, each, turn)
  end
end

-- Of equals the first wins: the drawn backend, then the shortlist, then the prefix's holders.
local function pick_among(tx, request, search, size)
  local best, unit = { pool = search.pools[1] }, cost.unit(request, search.leg)
  local precision = cost.is_time(request, search.leg) and PRECISION or 0

  local function could_win(pool, score)
    local prefill = pool.role == 'decode' and search.prefill
    if score >= pools.FULL or not best.has_rival then
      return score < pools.FULL or not best.obstacle
    end
    local obstacle, price = prefill and prefill.obstacle or 0, score * unit + (prefill and search.least_price or 0)
    return obstacle < best.obstacle or (obstacle == best.obstacle and price + precision < best.cost)
  end

  local function visit(address, score, turn)
    if not address or search.avoided[address] then
      return
    elseif score == pools.FULL then -- it is not even read
      best.lack, best.obstacle = 'slot', OBSTACLES.slot
    else
      consider(tx, request, search, best, address, turn)
    end
  end

  visit(request.drawn[search.leg])
  local has_more = shortlist.visit(tx, search.pools, size, could_win, visit)
  local holders = request.prefix and request.prefix.holders or util.NONE
  for i = #holders, 1, -1 do -- the one that was used last comes last
    visit(holders[i].address)
  end
  visit(search.also)
  -- Room need not go with a low score, so these are named: what it has reserved, and what has gained room.
  for _, name in ipairs(request.reserved) do
    visit(string.match(name, '^[^#]*'))
  end
  for _, address in ipairs(request.waits_for_room and tx.offered or util.NONE) do
    visit(address)
  end
  return best.obstacle and best, has_more
end

local function pick_tied(tx, request, search)
  local pinned = request.pinned[search.leg]
  local address = pinned or request.wanted[search.leg]
  if address and not (pinned and request.excluded or request.failed)[address] then
    local best = { is_tied = true }
    consider(tx, request, search, best, address, nil, not pinned and request.wanted_ranks[search.leg])
    return best.backend and best
  end
end

function pick.best(tx, request, search)
  local best, has_more = pick_tied(tx, request, search), not request.pinned[search.leg]
  local size = tuning.SHORTLIST + #search.avoided
  -- A shortlist without room does not prove that no decoder has any, unless all room has been offered before.
  local is_narrow = request.waits_for_room and (request.is_narrow or search.leg == 'prefill')
  while has_more and not (best and (best.is_tied or best.has_rival or is_narrow)) do
    best, has_more = pick_among(tx, request, search, size)
    size, is_narrow = 4 * size, is_narrow or (request.waits_for_room and not tx:has_time())
  end
  return best
end

return pick
