-- Not a Redis script: a replica runs this itself, for the rules that it needs without Redis.
-- The fleet is then its last view, with its own load. See proxy/scheduler/fallback.py.
--
-- Result: the functions that proxy/store/scripts.py calls
--include lib/fleet/state
--include lib/scheduling/charge
--include lib/scheduling/order
--include lib/scheduling/place
--include lib/scheduling/rates

local function name_of(pool)
  return pool.role .. '\n' .. (pool.model or '') .. '\n' .. (pool.group and '=' .. pool.group or '')
end

local function by_score(one, other)
  return one.floor < other.floor or (one.floor == other.floor and one.address < other.address)
end

local function fleet_of(backends, turns, config)
  local sorted = {}
  local function members_of(pool)
    local members = sorted[name_of(pool)]
    if not members then
      members = {}
      for address, backend in pairs(backends) do
        if is_in(pool, backend) then
          members[#members + 1] = { address = address, floor = pool_score(backend, config) }
        end
      end
      table.sort(members, by_score)
      sorted[name_of(pool)] = members
    end
    return members
  end

  local fleet = {}
  function fleet.backend(address)
    return backends[address] or {}
  end
  function fleet.range(pool, first, count)
    local members, page = members_of(pool), {}
    for rank = first + 1, math.min(first + count, #members) do
      table.insert(page, members[rank].address)
      table.insert(page, members[rank].floor)
    end
    return page
  end
  function fleet.count(pool, floor)
    local count = 0
    for _, member in ipairs(members_of(pool)) do
      count = count + (member.floor == floor and 1 or 0)
    end
    return count
  end
  function fleet.turn(pool)
    return turns[name_of(pool)] or 0
  end
  return fleet
end

local rules = {
  is_let_in = is_let_in, state_of = state_of, health_after = health_after, exceeds_cap = exceeds_cap, take_from = take_from,
}

-- Returns the lease, 'wait', or nil if nothing can serve the request.
function rules.place(json, config, backends, turns)
  local request = read_request(json, config)
  local placement = place(fleet_of(backends, turns, config), request, config)
  if not placement or not has_room(placement) then
    return placement and 'wait'
  end
  for _, picked in ipairs({ placement.decode, placement.prefill }) do
    local name = name_of(picked.pools[1])
    turns[name] = picked.turn or turns[name]
  end
  return lease_for(request, placement, config)
end

function rules.queue_position(json, config)
  local request = read_request(json, config)
  local is_tenants = request.tenant and not request.is_resumed
  return is_tenants and request.tenant.priority or order(request, config), lane_of(request)
end

return rules
