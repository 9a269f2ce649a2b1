-- Picks the backend for one leg: the one that the request is tied to by a pin or a session, or else
-- the cheapest. It need not have room. One that is only busy is worth waiting for while it is the cheapest.
--
-- A search is {leg, pools, avoided: a set of addresses}. With `is_whole` the winner does both legs, and with
-- `is_optional` it need not. If its decoders need a prefiller, it also has:
--   prefill              the pick among all prefillers
--   partner_of(decoder)  the pick of that decoder's prefiller, and what it adds to the cost
--   also                 optionally, a decoder to look at
local cost, room, shortlist = require('scheduling/cost'), require('scheduling/room'), require('scheduling/shortlist')
local pools, stats = require('fleet/pools'), require('fleet/stats')
local budget, tuning, util = require('budget'), require('tuning'), require('util')

-- Those of a route's legs add up. Only a lack of memory makes that odd, and its price is in tokens.
local OBSTACLES = { time = 0, memory = 1, reservation = 2, slot = 2, cache = 2 }
local PRECISION = 1 -- in milliseconds; no prediction is finer

local pick = {}

-- A pick is nil if no backend could take the leg, and otherwise has these fields. Naming them sizes the table.
local function no_pick(pool, is_tied)
  return {
    backend = nil, partner = nil, -- the winner or its rank, and its prefiller's pick; no backend if all are full
    lack = nil, -- why it has no room: see room.lua
    obstacle = nil, cost = nil, -- of the whole route, by which picks compare in this order
    job = nil, -- see cost.lua
    is_drawn = nil, -- whether it is worth waiting for, as a tie or a history makes it
    is_tied = is_tied, -- whether there was no choice
    pool = pool, turn = nil, -- the turn that it takes in that pool, if it won among equals
    has_rival = nil, -- whether any candidate has room
    lowest = nil, -- the lowest score that the request could have had
  }
end

local function job_of(search, role)
  return (search.is_whole or role == 'mixed') and 'whole' or role
end

-- Returns the obstacle and the price of a route, given what this backend lacks.
local function with_lack(request, backend, lack, is_drawn, price)
  if lack == 'time' or (is_drawn and lack ~= 'slot' and request.waits_for_room) then
    -- Its wait so far counts too, so that it never waits for much longer than it could gain.
    return OBSTACLES.time, price + room.time_to_fit(request, backend) + request.waited / 1000
  elseif lack == 'memory' then -- where it will fit soonest, and then it stays there
    return OBSTACLES.memory, request.reserved[backend.name] and 0 or room.missing_memory(request, backend)
  end
  return OBSTACLES[lack], price
end

function pick.beats(obstacle, price, other)
  return obstacle < (other.obstacle or math.huge) or (obstacle == other.obstacle and price < (other.cost or math.huge))
end

-- Enters a backend or a rank in `best`, if it beats that.
local function weigh(tx, request, search, best, backend, turn)
  local job, partner, price = job_of(search, backend.role), nil, 0
  if job == 'decode' and search.prefill then
    partner, price = search.partner_of(backend)
  end
  if not price or (search.is_optional and not room.allows_whole(request, backend, tx.config)) then
    return
  end
  price = price + cost.of(request, backend, job, tx.config)
  if best.has_rival and best.obstacle == 0 and price >= best.cost then
    return
  end
  local lack, obstacle = room.lack(tx, request, backend, job), 0
  local is_drawn = lack and lack ~= 'cache' and (best.is_tied or cost.has_history(request, backend))
  if lack then
    obstacle, price = with_lack(request, backend, lack, is_drawn, price)
  end
  obstacle = obstacle + (partner and partner.obstacle or 0)
  best.has_rival = best.has_rival or (not lack and obstacle <= (partner and search.prefill.obstacle or 0))
  if pick.beats(obstacle, price, best) then
    best.backend, best.job, best.partner, best.turn = backend, job, partner, turn
    best.lack, best.is_drawn, best.obstacle, best.cost = lack, is_drawn, obstacle, price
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
  local best, unit = no_pick(search.pools[1]), cost.unit(request, search.leg)
  local is_time, least = cost.is_time(request, search.leg), {}
  local visited = {}
  for _, pool in ipairs(search.pools) do
    local job = job_of(search, pool.role)
    least[pool] = (is_time and cost.least(request, pool.role, job) + PRECISION or 0) + (job == 'decode' and search.least_price or 0)
  end

  local function could_win(pool, score)
    if score >= pools.FULL or not best.has_rival then
      return score < pools.FULL or not best.obstacle
    end
    local obstacle = pool.role == 'decode' and search.prefill and search.prefill.obstacle or 0
    return obstacle < best.obstacle or (obstacle == best.obstacle and score * unit + least[pool] < best.cost)
  end

  local function visit(address, score, turn)
    if not address or visited[address] or search.avoided[address] then
      return
    elseif score == pools.FULL then -- it is not even read
      best.lack, best.obstacle = 'slot', OBSTACLES.slot
    else
      visited[address] = true
      consider(tx, request, search, best, address, turn)
    end
  end

  visit(request.drawn[search.leg])
  local has_more = shortlist.visit(tx, search.pools, size, could_win, visit)
  for _, pool in ipairs(search.pools) do
    local holders = cost.prefix_on(request, pool.role).holders or util.NONE
    for i = #holders, 1, -1 do -- the one that was used last comes last
      visit(holders[i].role == pool.role and holders[i].address)
    end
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
    local best = no_pick(nil, true)
    consider(tx, request, search, best, address, nil, not pinned and request.wanted_ranks[search.leg])
    return (best.backend or (search.is_optional and best.lowest)) and best
  end
end

function pick.best(tx, request, search)
  local best, has_more = pick_tied(tx, request, search), not request.pinned[search.leg]
  local size = tuning.SHORTLIST + #search.avoided
  -- A shortlist without room does not prove that no decoder has any, unless all room has been offered before.
  local is_narrow = request.waits_for_room and (request.is_narrow or search.leg == 'prefill')
  while has_more and not (best and (best.is_tied or best.has_rival or is_narrow)) do
    best, has_more = pick_among(tx, request, search, size)
    has_more = has_more and not search.is_optional
    size, is_narrow = 4 * size, is_narrow or (request.waits_for_room and not tx:has_time())
  end
  return best
end

return pick
