-- Pick: the backend for one leg. It is the one that the request is tied to, by a pin or a session,
-- or else the candidate that fits and has the lowest score.
--
-- A pick is nil if no backend could take the leg, and otherwise:
--   backend  the winner, or its rank; nil if the request has to wait for room
--   pools    where it was looked for
--   tied_to  the address, if there was no choice
--   turn     the turn that the winner takes, if it won a tie
--   floor    the lowest pool_score that the request could have had; FULL if all are full
--include lib/scheduling/ranks
--include lib/scheduling/request
--include lib/scheduling/shortlist
--export pick

local SHORTLIST_SIZE = 8
-- A loss of time below this part of an engine's lead is within what predictions err by.
local NEGLIGIBLE = 0.01

local function is_eligible(backend, search)
  for i = 1, #search.pools do
    if is_in(search.pools[i], backend) then
      return not search.accepts or search.accepts(backend)
    end
  end
  return false
end

-- Of equal scores the first wins: the drawn backend, then the shortlist, then the prefix's holders.
-- Also returns whether a longer shortlist might have a better one.
local function pick_among(size, fleet, request, config, search)
  local best, lowest = { pools = search.pools }, math.huge
  -- A floor is a load, and so no bound on a score that is a time.
  local negligible = is_timed(request, search.pools[#search.pools]) and NEGLIGIBLE * request.timing.lead

  local function could_win(floor)
    return floor < FULL and (negligible or floor) < lowest
  end

  -- One that could not win is not even read.
  local function consider(address, floor, turn)
    if search.avoided[address] then
      return true
    end
    local backend = (not floor or could_win(floor)) and fleet.backend(address)
    if backend and not is_eligible(backend, search) then
      return true
    end
    best.floor = math.min(best.floor or FULL, floor or pool_score(backend, config))
    if backend then
      local winner, its_score = best_within(backend, request, config, lowest)
      if its_score then
        lowest, best.backend, best.turn = its_score, winner, turn
      end
    end
    return floor and could_win(floor)
  end

  if request.drawn[search.leg] then
    consider(request.drawn[search.leg])
  end
  local has_more = visit_shortlist(fleet, search.pools, size, consider)
  local holders = request.prefix and request.prefix.engines or NONE
  for i = #holders, 1, -1 do -- the one that was used last comes last
    consider(holders[i])
  end
  -- Room under the `latency` policy need not go with a low load, so a release names its backend.
  for address in pairs(request.may_hold and request.freed or NONE) do
    consider(address)
  end
  return best.floor and best, has_more
end

local function pick_tied(fleet, request, config, search)
  local pinned = request.pinned[search.leg]
  local address = pinned or request.wanted[search.leg]
  if not address or (pinned and request.excluded or request.failed)[address] then
    return nil
  end
  local backend = fleet.backend(address)
  if is_eligible(backend, search) then
    local wanted_rank = not pinned and request.wanted_ranks[search.leg]
    local winner, has_room = best_within(backend, request, config, math.huge, wanted_rank)
    return { pools = search.pools, tied_to = address, floor = pool_score(backend, config), backend = has_room and winner }
  end
end

-- `search` is {leg, pools, avoided: a set of addresses, accepts: optionally, a further filter}.
local function pick(fleet, request, config, search)
  local tied = pick_tied(fleet, request, config, search)
  if tied or request.pinned[search.leg] then
    return tied
  end
  -- A mixed backend that is best for a long prompt often has much load.
  local size = (request.timing and request.timing.is_mixed and 2 or 1) * SHORTLIST_SIZE + #search.avoided
  while true do
    local best, has_more = pick_among(size, fleet, request, config, search)
    -- A shortlist without room does not prove that nothing fits. But a held request is looked at
    -- again with each release, and Redis's work must not grow with the fleet.
    if (best and (best.backend or (request.may_hold and best.floor < FULL))) or not has_more then
      return best
    end
    size = 4 * size
  end
end
