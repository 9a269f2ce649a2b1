-- Starts or ends a drain for maintenance, on all of the backends or none.
--
-- Input:  addresses
--         intent  'drain' or 'serve'
--         reason  text for people
--         force   whether the last serving backends of a role, for any model, may be drained
--         timeout  optional: milliseconds after which the replicas move its requests away
-- Result: the reason for refusing, or nil
--include lib/fence
--include lib/fleet/backend

local addresses, intent, reason, force = input.addresses, input.intent, input.reason, input.force
local timeout = input.timeout

local backends, staying = {}, {}
for i, address in ipairs(addresses) do
  local backend = read_backend(address)
  if not backend or backend.state == 'removed' then
    return address .. ' is not registered'
  elseif backend.state == 'tainted' then
    return address .. ' is being removed; add it again first'
  end
  local pools = pool_keys(backend.role, cjson.decode(backend.models), nil, {})
  for _, pool in ipairs(backend.state == 'serving' and pools or {}) do
    staying[pool] = (staying[pool] or redis.call('ZCARD', pool)) - 1
    if staying[pool] == 0 and intent == 'drain' and not force then
      return address .. ' is the last serving ' .. backend.role
        .. ' backend for its model; draining it needs force'
    end
  end
  backends[i] = backend
end

for _, backend in ipairs(backends) do
  backend.intent, backend.reason, backend.stamp = intent, reason, tostring(next_version())
  backend.deadline, backend.overdue = timeout and tostring(now() + timeout) or '0', '0'
  request_review()
  save_backend(backend, intent == 'drain' and 'drain' or 'undrain')
end
