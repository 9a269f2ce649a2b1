-- Starts or ends a drain for maintenance, or refuses that for all of the backends.
--
-- Input:  addresses
--         intent  'drain' or 'serve'
--         reason  text for people
--         force   whether the last serving backends of a role, for any model, may be drained
--         timeout  optional: milliseconds after which the replicas move its requests away
-- Result: how many of the addresses are done, or the reason for refusing
--include lib/fence
--include lib/fleet/backend

local addresses, intent, reason, force = input.addresses, input.intent, input.reason, input.force
local timeout = input.timeout

local staying = {}

-- Counts the backend out of its pools.
local function is_last_of_a_pool(backend)
  for _, pool in ipairs(pool_keys(backend.role, cjson.decode(backend.models), nil, {})) do
    staying[pool] = (staying[pool] or redis.call('ZCARD', pool)) - 1
    if staying[pool] == 0 then
      return true
    end
  end
end

for _, address in ipairs(addresses) do
  local known = glance_at(address, { 'role', 'state', 'models' })
  if not known.state or known.state == 'removed' then
    return address .. ' is not registered'
  elseif known.state == 'tainted' then
    return address .. ' is being removed; add it again first'
  elseif intent == 'drain' and not force and known.state == 'serving' and is_last_of_a_pool(known) then
    return address .. ' is the last serving ' .. known.role .. ' backend for its model; draining it needs force'
  end
end

request_review()
return change_some(addresses, function(address)
  local backend = read_backend(address)
  backend.intent, backend.reason, backend.stamp = intent, reason, tostring(next_version())
  backend.deadline, backend.overdue = timeout and tostring(now() + timeout) or '0', '0'
  save_backend(backend, intent == 'drain' and 'drain' or 'undrain')
end)
