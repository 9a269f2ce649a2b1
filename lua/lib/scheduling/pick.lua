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

local function is_in_any(pools, backend)
  for _, pool in ipairs(pools) do
    if is_in(pool, backend) then
      return true
    end
  end
  return false
end

-- Of equal scores the first wins: the drawn backend, then the shortlist, then the prefix's holders.
local function candidates_for(request, leg, listed)
  local drawn, holders = request.drawn[leg], request.prefix and request.prefix.engines or NONE
  if drawn then
    table.insert(listed, 1, { address = drawn })
  end
  for i = #holders, 1, -1 do -- the one that was used last comes last
    listed[#listed + 1] = { address = holders[i] }
  end
  -- Room under the `latency` policy need not go with a low load, so a release names its backend.
  for address in pairs(request.may_hold and request.freed or NONE) do
    listed[#listed + 1] = { address = address }
  end
  return listed
end

local function is_eligible(backend, search)
  return is_in_any(search.pools, backend) and (not search.accepts or search.accepts(backend))
end

local function pick_among(candidates, fleet, request, config, search)
  local best, lowest = { pools = search.pools }, math.huge
  local by_time = is_timed(request, search.pools[#search.pools])
  for _, candidate in ipairs(candidates) do
    local floor, is_avoided = candidate.floor, search.avoided[candidate.address]
    -- One that is full, or cannot score lower than the best so far, is not even read.
    local may_win = not is_avoided and (not floor or (floor < FULL and (by_time and 0 or floor) < lowest))
    local backend = may_win and fleet.backend(candidate.address)
    if not is_avoided and (not backend or is_eligible(backend, search)) then
      best.floor = math.min(best.floor or FULL, floor or pool_score(backend, config))
      if backend then
        local winner, its_score = best_within(backend, request, config)
        if its_score and its_score < lowest then
          lowest, best.backend, best.turn = its_score, winner, candidate.turn
        end
      end
    end
  end
  return best.floor and best
end

local function pick_tied(fleet, request, config, search)
  local pinned = request.pinned[search.leg]
  local address = pinned or request.wanted[search.leg]
  if not address or (pinned and request.excluded or request.failed)[address] then
    return nil
  end
  local backend = fleet.backend(address)
  if is_eligible(backend, search) then
    local winner, has_room = best_within(backend, request, config, not pinned and request.wanted_ranks[search.leg])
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
    local listed, has_more = shortlist(fleet, search.pools, size)
    local best = pick_among(candidates_for(request, search.leg, listed), fleet, request, config, search)
    -- A shortlist without room does not prove that nothing fits. But a held request is looked at
    -- again with each release, and Redis's work must not grow with the fleet.
    if (best and (best.backend or (request.may_hold and best.floor < FULL))) or not has_more then
      return best
    end
    size = 4 * size
  end
end
