-- Corrects what a tenant was charged for a request, now that its tokens are known.
--
-- Input:  id (the tenant's name), scope, and by how much its `tokens` and its `work` were too low
-- Result: nil
--include lib/queue/tenants

local function settle_tenant(call)
  local name = key('tenant', call.id)
  if call.tokens and tonumber(redis.call('HGET', name, 'tokens')) then
    redis.call('HINCRBYFLOAT', name, 'tokens', whole(-call.tokens))
  end
  if call.work and redis.call('HEXISTS', name, 'owed ' .. call.scope) == 1 then
    redis.call('HINCRBY', name, 'owed ' .. call.scope, whole(call.work))
  end
end
