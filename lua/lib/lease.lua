-- A lease maps each leg, `prefill` or `decode`, to a charge:
-- {backend, url, role, incarnation, load}. Changes are tallied and then committed, so a backend
-- is written once and never looks idle halfway through a script.
--include backend

local function tally(changes, lease, sign)
  for _, charge in pairs(lease) do
    local id = charge.backend .. ' ' .. charge.incarnation
    local change = changes[id]
      or { address = charge.backend, incarnation = charge.incarnation, load = 0, requests = 0 }
    change.load, change.requests = change.load + sign * charge.load, change.requests + sign
    changes[id] = change
  end
  return changes
end

local function commit(changes)
  for _, change in pairs(changes) do
    local address, record = change.address, key('backend', change.address)
    local incarnation, role, state, models, weight =
      unpack(redis.call('HMGET', record, 'incarnation', 'role', 'state', 'models', 'weight'))
    if incarnation == change.incarnation and (change.load ~= 0 or change.requests ~= 0) then
      local load = tonumber(redis.call('ZINCRBY', key('load', role), change.load, address))
      score_in_pools(address, role, state, models, load / tonumber(weight))
      if change.requests ~= 0 then
        redis.call('HINCRBY', record, 'inflight', change.requests)
        if state ~= 'serving' then
          settle(read_backend(address))
        end
      end
    end
  end
end

-- Makes `leases` (id -> lease) all that `owner` holds, besides the ids in `spared`.
-- Each charge goes to the backend that has its address now, and to nobody if there is none.
local function replace_leases(owner, leases, spared)
  local stored, changes, incarnations = key('leases', owner), {}, {}
  for id, lease in pairs(read_hash(stored)) do
    if not spared[id] then
      tally(changes, cjson.decode(lease), -1)
      redis.call('HDEL', stored, id)
    end
  end
  for id, lease in pairs(leases) do
    for _, charge in pairs(lease) do
      if not incarnations[charge.backend] then
        local backend = read_backend(charge.backend)
        incarnations[charge.backend] =
          backend and backend.state ~= 'removed' and backend.incarnation or 'none'
      end
      charge.incarnation = incarnations[charge.backend]
    end
    tally(changes, lease, 1)
    redis.call('HSET', stored, id, cjson.encode(lease))
  end
  commit(changes)
end
