-- A lease maps each leg, `prefill` or `decode`, to a charge:
-- {backend, url, role, incarnation, load}, with `rank` on an engine that has several,
-- with `work` until its prefill is done, and for a
-- prefiller with `is_holding` from then on.
-- Changes are tallied and then committed, so a backend is written once and never looks idle
-- halfway through a script.
--include lib/fleet/backend
--include lib/queue/tenants
--export freed_tenants, tally, write_scores, write_commits, commit, DROPS_AT_ONCE, put_leases, drop_leases

local tenant_changes = {} -- name -> what its requests in flight are about to change by
local freed_tenants = {} -- those that have ended one since the queue was last looked at

local function tally(changes, lease, sign)
  for _, charge in pairs(lease) do
    if charge.tenant then
      tenant_changes[charge.tenant] = (tenant_changes[charge.tenant] or 0) + sign * (charge.slots or 1)
    end
    local backend = stats_of(charge.backend)
    if backend.incarnation == charge.incarnation then
      local change = changes[charge.backend] or { load = 0, requests = 0, holding = 0, work = 0 }
      change.load, change.requests = change.load + sign * charge.load, change.requests + sign
      change.holding = change.holding + (charge.is_holding and sign or 0)
      change.work = change.work + sign * (charge.work or 0)
      changes[charge.backend] = change
      if backend.ranks then
        charge_rank(backend.ranks, charge, sign)
      end
    end
  end
  return changes
end

-- Address -> the load that Redis has yet to be told of, and those whose pools have yet to be.
-- Whoever reads the pools calls write_scores first, and whoever ends the script write_commits.
local unwritten, unscored = {}, {}

local function write_scores()
  for address in pairs(unscored) do
    local backend = stats_of(address)
    if backend.ranks then
      link_ranks(backend)
    end
    score_in_pools(backend)
    unscored[address] = nil
  end
end

local function write_commits()
  write_scores()
  for address, added in pairs(unwritten) do
    local backend = stats_of(address)
    redis.call('HSET', backend.key, 'inflight', whole(backend.requests + backend.holding),
      'holding', whole(backend.holding), 'peak', whole(backend.peak), 'written', whole(backend.written),
      'backlog', whole(backend.backlog))
    if backend.ranks then
      redis.call('HSET', backend.key, 'ranks', cjson.encode(backend.ranks))
    end
    redis.call('ZINCRBY', key('load', backend.role), whole(added), address)
    if backend.state ~= 'serving' then
      settle(read_backend(address))
    end
    unwritten[address] = nil
  end
end

local function commit(changes)
  for name, change in pairs(tenant_changes) do
    if change ~= 0 then
      count_inflight(name, change)
      freed_tenants[name] = freed_tenants[name] or change < 0 or nil
    end
    tenant_changes[name] = nil
  end
  for address, change in pairs(changes) do
    local backend = stats_of(address)
    if change.load ~= 0 or change.requests ~= 0 or change.holding ~= 0 or change.work ~= 0 or backend.ranks then
      backend.load = backend.load + change.load
      backend.requests = backend.requests + change.requests - change.holding
      backend.holding = backend.holding + change.holding
      backend.backlog = backend.requests > 0 and math.max(0, backend.backlog + change.work) or 0
      backend.peak = math.max(backend.peak, backend.requests)
      unwritten[address], unscored[address] = (unwritten[address] or 0) + change.load, true
    end
  end
  return changes
end

local DROPS_AT_ONCE = 300 -- leases or waiters, so that no script takes long

-- Enters `leases` (id -> lease) in place of what `owner` has under those ids.
-- Each charge goes to the backend that has its address now, and to nobody if there is none.
local function put_leases(owner, leases)
  local stored, changes = key('leases', owner), {}
  for id, lease in pairs(leases) do
    tally(changes, cjson.decode(redis.call('HGET', stored, id) or '{}'), -1)
    for _, charge in pairs(lease) do
      local backend = stats_of(charge.backend)
      charge.incarnation = backend.state ~= 'removed' and backend.incarnation or 'none'
    end
    tally(changes, lease, 1)
    redis.call('HSET', stored, id, cjson.encode(lease))
  end
  commit(changes)
  write_commits()
end

-- Ends up to `most` of the leases of `owner` whose ids are not `spared`. Returns whether that was all.
local function drop_leases(owner, spared, most)
  local stored, changes, count = key('leases', owner), {}, 0
  for _, id in ipairs(redis.call('HKEYS', stored)) do
    count = count + (spared[id] and 0 or 1)
    if not spared[id] and count <= most then
      tally(changes, cjson.decode(redis.call('HGET', stored, id)), -1)
      redis.call('HDEL', stored, id)
    end
  end
  commit(changes)
  write_commits()
  return count <= most
end
