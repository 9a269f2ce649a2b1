-- Registers a replica's new connection, and puts back whatever Redis lost or missed meanwhile.
-- From then on, calls from the replica's older connections are refused. Its waiters queue anew.
--
-- A large fleet takes several calls, so that none holds Redis up. Each has some of these parts,
-- which are listed in their order:
--
-- Input:  format    the state format that the replica speaks; in every call
--         replica   {ttl: milliseconds until it counts as dead, description: text for people,
--                    flags: its fleet-wide flags, as JSON text, file: the hash of its --config, if any,
--                    config: the flags' FleetConfig as it last read it, or its own; JSON text,
--                    applied: the Applied that it knows; the later version wins,
--                    version, gate: of its view}
--         records   address -> record, as last read from Redis
--         known     {addresses: of all those records, forgotten_at}
--         declared  [{address, url, role, group, weight}], from the replica's flags
--         reports   on the pods that it discovers; see lib/fleet/reports.lua
--         pods      'some' or 'all' of the changes that those ask for are made, before any lease needs them
--         reached   address -> models (JSON text), for the backends that it believes are up
--         waiters   'some' or 'all', to drop. They go first, or one might be granted over its lease.
--         leases    id -> lease
--         drops     the ids of all those; some of its other leases are dropped. They go last, or a
--                   backend would look idle in between.
--         last      {held: the ids of all its leases, applied_version}
-- Result: for the last, the whole view; see lib/fleet/view.lua
--include lib/format
--include lib/fleet/adopt
--include lib/queue/lease
--include lib/fleet/reports
--include lib/fleet/restore
--include lib/fleet/view
--include lib/queue/ordering

local function register(given)
  redis.call('HSET', key('meta'), 'format', input.format)
  redis.call('HSET', key('generations'), replica, generation)
  redis.call('SADD', key('replicas'), replica)
  beat(given.ttl, given.description)
  if given.version > meta('version') then
    start_recovery(given.ttl)
  end

  redis.call('HSET', key('flags'), replica, given.flags)
  if given.file ~= '' then
    redis.call('HSET', key('files'), replica, given.file)
  end
  adopt_config(given.config, given.version == 0)
  if given.applied.version > applied_version() then
    local is_first_file = given.version == 0 and cjson.decode(given.applied.rules).has_tenants
    if not (is_first_file and has_first_release()) then
      store_applied(given.applied)
      publish({ event = 'config', version = given.applied.version, cause = 'from replica ' .. replica })
    end
  end
  update_ordering()
  restore_clock(given.version, given.gate)
end

-- A tombstone stays one, so a starting replica does not bring back what an operator removed.
local function declare(given)
  redis.call('SADD', key('declared', replica), given.address)
  local backend = read_backend(given.address) or new_backend(given.address, given.url, given.role)
  local has_moved = false
  for _, field in ipairs(backend.by_api == '0' and { 'url', 'role', 'group', 'weight' } or {}) do
    has_moved = has_moved or backend[field] ~= tostring(given[field])
    backend[field] = tostring(given[field])
  end
  if has_moved or backend.by_flags == '0' then
    backend.by_flags = '1'
    save_backend(backend, 'add')
  end
end

-- Or a backend that came up during an outage would get no requests until its next probe.
local function vouch_for(address, models)
  local stored = glance_at(address, { 'state', 'health' })
  if stored.state and stored.state ~= 'removed' and stored.health ~= 'up' then
    local backend = read_backend(address)
    backend.health, backend.models = 'up', models
    save_backend(backend, 'health')
  end
end

local registered = tonumber(redis.call('HGET', key('generations'), replica)) or 0
if (input.replica and generation <= registered) or (not input.replica and generation ~= registered) then
  return redis.error_reply('FENCED this replica has a newer connection')
elseif input.replica then
  register(input.replica)
end
restore_records(input.records or NONE)
if input.known then
  restore_removals(set_of(input.known.addresses), input.known.forgotten_at)
end
for _, backend in ipairs(input.declared or NONE) do
  declare(backend)
end
take_reports(input.reports or NONE)
if input.pods and meta('pods_lag') == 1 then
  saves_left = input.pods == 'all' and math.huge or saves_left
  follow_selections()
end
for address, models in pairs(input.reached or NONE) do
  vouch_for(address, models)
end
if input.waiters then
  drop_waiters(replica, input.waiters == 'all' and math.huge or DROPS_AT_ONCE)
end
put_leases(replica, input.leases or NONE)
if input.drops then
  drop_leases(replica, set_of(input.drops), DROPS_AT_ONCE)
end
if input.last then
  drop_leases(replica, set_of(input.last.held), math.huge)
  request_review()
  unsettle()
  return view_since(0, input.last.applied_version)
end
